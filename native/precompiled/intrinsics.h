// Parsing these takes longer than compiling most of the kernel files.
#include <immintrin.h>
#include <math.h>
