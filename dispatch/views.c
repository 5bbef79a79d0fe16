// Which views each routine reads or writes where they lie. fuelcpu/_core/routines.py says what it needs of each.
#include "dispatch/call.h"
#include "native/base.h"

#define LIST_NEEDS(name, needs) [FC_ROUTINE_##name] = needs,

static const char *const needs[] = {FC_VIEW_NEEDS(LIST_NEEDS)};

static int64_t magnitude(int64_t x) { return x < 0 ? -x : x; }

// True if each axis steps over all that the finer ones reach, as in any slice or permutation of a dense array.
static bool has_separate_elements(const fc_view *view) {
    for (int64_t axis = 0; axis < view->rank; axis++) {
        int64_t stride = magnitude(view->strides[axis]), reach = view->item_bytes;
        for (int64_t finer = 0; finer < view->rank; finer++)
            if (finer != axis && magnitude(view->strides[finer]) <= stride)
                reach += (view->shape[finer] - 1) * magnitude(view->strides[finer]);
        if (view->shape[axis] > 1 && stride < reach) return false;
    }
    return true;
}

int fc_takes_view(int64_t routine, int64_t slot, int64_t count, const fc_view *view) {
    if (routine < 0 || routine >= FC_ROUTINE_COUNT || view->rank < 1 || view->rank > FC_MAX_RANK) return false;
    // The first input's letter stands for all of any number.
    const char *letters = needs[routine];
    const char need = letters[0] == '*'                 ? letters[slot == count - 1 ? 2 : 1]
                      : slot < (int64_t)strlen(letters) ? letters[slot]
                                                        : '-';
    if (need == '-' || ((need == 'A' || need == 'R') && !has_separate_elements(view))) return false;
    if (need == 'a' || need == 'A') return true;
    bool dense = false;
    for (int64_t axis = 0; axis < view->rank; axis++) {
        const bool last = axis == view->rank - 1;
        if (view->shape[axis] > 1 && view->strides[axis] % view->item_bytes) return false;
        if (view->shape[axis] > 1 ? view->strides[axis] == view->item_bytes : need != 'd') dense |= last || need == 'd';
    }
    return dense;
}
