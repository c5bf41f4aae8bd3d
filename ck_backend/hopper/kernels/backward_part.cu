// The backward over a part of the queries, so that few keys fill the GPU.
#define ONLY_A_PART
#include "kernels/backward.cu"
