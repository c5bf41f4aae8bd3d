// Triton's HIP headers lack this one. ck_tile includes it, but needs only what it would bring
// along.
#include <assert.h>
