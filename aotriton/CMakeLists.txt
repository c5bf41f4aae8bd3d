target_sources(transformer_engine_rocm PRIVATE
  launcher/backend.cpp launcher/image_library.cpp launcher/launch_list.cpp launcher/mask.cpp
  launcher/params.cpp
  launcher/fp8.cpp launcher/splits.cpp)

add_subdirectory(library)

option(NVTE_AOTRITON_NATURAL_EXP "Softmax takes exp in place of exp2, for debugging" OFF)

if(NOT NVTE_GPU_ARCHS)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
file(GLOB image_sources CONFIGURE_DEPENDS *.py kernels/*.py tuning/*.py tuning/*.json
  ${PROJECT_SOURCE_DIR}/build_tools/*.py)
set(images ${CMAKE_CURRENT_BINARY_DIR}/aotriton.images)

# One target for each architecture, chained, because each compiles on every core.
foreach(architecture IN LISTS NVTE_GPU_ARCHS)
  add_custom_command(
    OUTPUT ${images}/${architecture}/index.txt
    COMMAND ${Python_EXECUTABLE} -m aotriton.compile --arch ${architecture} --output ${images}
            $<$<BOOL:${NVTE_AOTRITON_NATURAL_EXP}>:--natural-exp>
    DEPENDS ${image_sources}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    COMMENT "Compiling the ${architecture} images"
    COMMAND_EXPAND_LISTS USES_TERMINAL VERBATIM)
  add_custom_target(images_${architecture} ALL DEPENDS ${images}/${architecture}/index.txt)
  if(previous_target)
    add_dependencies(images_${architecture} ${previous_target})
  endif()
  set(previous_target images_${architecture})
  install(DIRECTORY ${images}/${architecture} DESTINATION lib/aotriton.images)
endforeach()
