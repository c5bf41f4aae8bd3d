// The backward where one tile holds all keys, so that dQ needs no sums.
#define ALL_KEYS_AT_ONCE
#include "kernels/backward.cu"
