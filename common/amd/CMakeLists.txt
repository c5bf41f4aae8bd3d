target_sources(transformer_engine_rocm PRIVATE
  centring.cpp dropout.cpp fixups.cpp limits.cpp redo.cpp steps.cpp)

set(architectures ${NVTE_GPU_ARCHS})
if(USE_FUSED_ATTN_AOTRITON)
  list(FILTER architectures INCLUDE REGEX "^gfx")
else()
  list(FILTER architectures INCLUDE REGEX "^gfx(942|950)$")
endif()
if(NOT architectures OR NOT (USE_FUSED_ATTN_AOTRITON OR USE_FUSED_ATTN_CK))
  return()
endif()

nvte_add_images(fixup common.amd.images "${architectures}"
  ${PROJECT_SOURCE_DIR}/aotriton/kernels/*.py)
