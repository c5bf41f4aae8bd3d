// The forward in pairs of blocks that stream the same keys, and load half of them each.
#define IN_PAIRS
#include "kernels/forward.cu"
