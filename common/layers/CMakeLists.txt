target_sources(transformer_engine_rocm PRIVATE library.cpp)

# A build without the Triton backend may have no Triton.
if(NOT USE_FUSED_ATTN_AOTRITON OR NOT NVTE_BUILD_PYTHON OR NOT NVTE_GPU_ARCHS)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
file(GLOB image_sources CONFIGURE_DEPENDS images/*.py ${PROJECT_SOURCE_DIR}/build_tools/*.py)
set(images ${CMAKE_CURRENT_BINARY_DIR}/layer.images)
foreach(architecture IN LISTS NVTE_GPU_ARCHS)
  add_custom_command(
    OUTPUT ${images}/${architecture}/index.txt
    COMMAND ${Python_EXECUTABLE} -m common.layers.images --arch ${architecture} --output ${images}
    DEPENDS ${image_sources}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    COMMENT "Compiling the ${architecture} kernels of the layers"
    VERBATIM)
  add_custom_target(layer_images_${architecture} ALL DEPENDS ${images}/${architecture}/index.txt)
  install(DIRECTORY ${images}/${architecture} DESTINATION lib/layer.images)
endforeach()
