// NVRTC has no C library.
#include <cuda/std/climits>
