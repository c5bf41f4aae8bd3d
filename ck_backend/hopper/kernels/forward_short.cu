// The forward pass in narrow tiles of keys, for sequences that fit one.
#include "kernels/forward.cu"
