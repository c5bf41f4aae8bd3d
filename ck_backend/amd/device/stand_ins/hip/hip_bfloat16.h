// Triton's HIP headers lack this one. ck_tile includes it and uses nothing of it.
