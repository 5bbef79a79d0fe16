// Wine 8 lacks this library of Windows 10, which Rust programs such as safetensors load for random bytes.
#include <stddef.h>

unsigned char SystemFunction036(void *bytes, unsigned long count); // RtlGenRandom, in advapi32

__declspec(dllexport) int ProcessPrng(void *bytes, size_t count) { return SystemFunction036(bytes, count); }
