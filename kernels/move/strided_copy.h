// The copy behind every kernel that rearranges elements by strides.
#pragma once
#include "kernels/routine.h"
#include "native/walk.h"

enum { TO, FROM };
enum { PLANE_BYTES = 16384, PLANE_SIDE_BYTES = 256 };

typedef struct {
    char *data;
    int64_t row, column; // strides in bytes
} plane;

#define copy_strided FC_PASTE(fc_copy_strided, FC_ISA, f32)
#define copy_plane FC_PASTE(fc_copy_plane, FC_ISA, f32)
#define transpose FC_PASTE(fc_transpose, FC_ISA, f32)

// Copies every element of `space`, whose strides TO and FROM are in bytes. It uses the pool.
fc_status copy_strided(char *to, const char *from, const walk *space, int64_t item_bytes);

// On this thread. If one side is dense along the rows and the other across them, it is at most PLANE_BYTES.
void copy_plane(int64_t item_bytes, plane to, plane from, int64_t rows, int64_t columns, bool streaming);

// to[column][row] = from[row][column], with strides in bytes, on this thread.
void transpose(int64_t item_bytes, void *to, int64_t to_stride, const void *from, int64_t from_stride, int64_t rows,
               int64_t columns);

// memcpy, inline for the short runs where a call would dominate.
FC_INLINE void copy_run(char *to, const char *from, int64_t bytes) {
    if (bytes > 1024) {
        memcpy(to, from, (size_t)bytes);
    } else if (bytes >= VECTOR_BYTES) {
        int64_t at = 0;
        for (; at + 2 * VECTOR_BYTES < bytes; at += 2 * VECTOR_BYTES) {
            vu8 low = load_vector(from + at), high = load_vector(from + at + VECTOR_BYTES);
            store_vector(to + at, low);
            store_vector(to + at + VECTOR_BYTES, high);
            __asm__(""); // or the compiler turns the loop back into a call
        }
        if (at + VECTOR_BYTES < bytes) store_vector(to + at, load_vector(from + at));
        // A whole vector of 64 bytes would nearly always straddle two cache lines.
        if (VECTOR_BYTES == 64 && (bytes - 1) % 64 < 32)
            memcpy(to + bytes - 32, from + bytes - 32, 32);
        else
            store_vector(to + bytes - VECTOR_BYTES, load_vector(from + bytes - VECTOR_BYTES));
    } else {
        copy_few(to, from, bytes);
    }
}
