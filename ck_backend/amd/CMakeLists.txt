target_sources(transformer_engine_rocm PRIVATE
  launcher/aiter.cpp launcher/aiter_backward.cpp launcher/aiter_forward.cpp launcher/catalog.cpp
  launcher/composable.cpp launcher/slices.cpp launcher/vendor_backend.cpp)

set(NVTE_CK_INSTANCES default CACHE STRING "Composable Kernel's instances: none, test, default or wide")
set(NVTE_CK_COMPILER "" CACHE STRING "The clang++ that compiles Composable Kernel")
set(NVTE_AITER_PATH "" CACHE STRING "A checkout of AITER or its pinned wheel; empty downloads that")

set(architectures ${NVTE_GPU_ARCHS})
list(FILTER architectures INCLUDE REGEX "^gfx(942|950)$")
if(NOT architectures)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
set(images ${CMAKE_CURRENT_BINARY_DIR}/ck.images)

# These run at every build, so that a compiler installed since is found. The cache makes that quick.
foreach(architecture IN LISTS architectures)
  add_custom_target(ck_images_${architecture} ALL
    COMMAND ${Python_EXECUTABLE} -m ck_backend.amd.images --arch ${architecture} --output ${images}
            --instances=${NVTE_CK_INSTANCES} --compiler=${NVTE_CK_COMPILER}
            --aiter=${NVTE_AITER_PATH}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    COMMENT "Building AMD's ${architecture} images"
    USES_TERMINAL VERBATIM)
  install(DIRECTORY ${images}/${architecture} DESTINATION lib/ck.images)
endforeach()
