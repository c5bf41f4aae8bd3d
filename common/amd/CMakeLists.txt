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

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
file(GLOB image_sources CONFIGURE_DEPENDS images/*.py
  ${PROJECT_SOURCE_DIR}/build_tools/*.py ${PROJECT_SOURCE_DIR}/aotriton/kernels/*.py)
set(images ${CMAKE_CURRENT_BINARY_DIR}/fixup.images)
foreach(architecture IN LISTS architectures)
  add_custom_command(
    OUTPUT ${images}/${architecture}/index.txt
    COMMAND ${Python_EXECUTABLE} -m common.amd.images --arch ${architecture} --output ${images}
    DEPENDS ${image_sources}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    COMMENT "Compiling the ${architecture} fix-up kernels"
    VERBATIM)
  add_custom_target(fixup_images_${architecture} ALL DEPENDS ${images}/${architecture}/index.txt)
  install(DIRECTORY ${images}/${architecture} DESTINATION lib/fixup.images)
endforeach()
