// The forward with a third warpgroup, which keeps the matrix units busier where heads are small.
#include "kernels/forward.cu"
