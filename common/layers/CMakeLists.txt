target_sources(transformer_engine_rocm PRIVATE library.cpp)

# A build without the Triton backend may have no Triton.
if(NOT USE_FUSED_ATTN_AOTRITON OR NOT NVTE_BUILD_PYTHON OR NOT NVTE_GPU_ARCHS)
  return()
endif()

nvte_add_images(layer common.layers.images "${NVTE_GPU_ARCHS}")
