target_sources(transformer_engine_rocm PRIVATE
  backend.cpp bias/launch.cpp decode/launch.cpp fp8/launch.cpp image.cpp launch.cpp layout.cpp
  mask/launch.cpp ${CMAKE_CURRENT_BINARY_DIR}/hopper_images.cpp)

set(absence "")
if(NOT sm_90 IN_LIST NVTE_GPU_ARCHS)
  set(absence "not built; build with NVTE_GPU_ARCHS=sm_90")
else()
  find_program(NVTE_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NVTE_NVCC)
    execute_process(COMMAND ${NVTE_NVCC} --version OUTPUT_VARIABLE nvcc_banner ERROR_QUIET)
  endif()
  if(NOT nvcc_banner MATCHES "release ([0-9.]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.8)
    set(absence "not built; build with nvcc 12.8 or later on PATH or under CUDA_HOME")
    message(STATUS "ck-v3 for Hopper: ${absence}")
  endif()
endif()

# A change to any of these asks the cache again, whose key is only what the image includes.
file(GLOB_RECURSE image_sources CONFIGURE_DEPENDS *.cu *.cuh *params.h
  ${PROJECT_SOURCE_DIR}/common/include/*.h ${PROJECT_SOURCE_DIR}/common/runtime/tensor_map.h
  ${PROJECT_SOURCE_DIR}/build_tools/hopper_image.py)
set(definitions "")
set(entries "")
set(cubins "")

# Compiles kernels/NAME.cu, or decode/NAME.cu for decode_NAME and likewise for the other folders, and
# embeds it.
function(add_image kernel dtype features qk v consumers streamed_rows own_stages streamed_stages)
  string(TOLOWER "${kernel}_${features}_${dtype}_d${qk}" name)
  string(REPLACE "+" "_" name ${name})
  string(REPLACE "+" "+k" features ${features})
  if(NOT qk EQUAL v)
    string(APPEND name v${v})
  endif()
  if(kernel STREQUAL query_passes)
    string(APPEND name _q${streamed_rows})
  endif()
  list(LENGTH cubins number)
  set(cubin ${CMAKE_CURRENT_BINARY_DIR}/${name}.cubin)
  string(REGEX REPLACE "^kernels/(bias|decode|fp8|mask)_" "\\1/" source kernels/${kernel}.cu)
  string(COMPARE EQUAL ${dtype} bf16 is_bf16)
  string(COMPARE EQUAL ${dtype} e5m2 is_e5m2)
  add_custom_command(
    OUTPUT ${cubin}
    COMMAND ${Python_EXECUTABLE} -m build_tools.hopper_image ${cubin} ${NVTE_NVCC}
      ${CMAKE_CURRENT_SOURCE_DIR}/${source}
      -DIMAGE_IS_BF16=${is_bf16} -DIMAGE_IS_E5M2=${is_e5m2} -DIMAGE_FEATURES=k${features}
      -DIMAGE_HEAD_DIM_QK=${qk} -DIMAGE_HEAD_DIM_V=${v} -DIMAGE_CONSUMERS=${consumers}
      -DIMAGE_STREAMED_ROWS=${streamed_rows} -DIMAGE_OWN_STAGES=${own_stages}
      -DIMAGE_STREAMED_STAGES=${streamed_stages}
    DEPENDS ${image_sources}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    COMMENT "Compiling the Hopper image ${name}"
    VERBATIM)
  string(APPEND definitions "EMBED(hopper_image_${number}, \"${cubin}\");\n")
  string(APPEND entries "      {\"hopper_${name}\", \"${kernel}\", \"${dtype}\", k${features}, ${qk}, ${v}, "
    "${consumers}, ${streamed_rows}, hopper_image_${number}},\n")
  set(definitions "${definitions}" PARENT_SCOPE)
  set(entries "${entries}" PARENT_SCOPE)
  set(cubins ${cubins} ${cubin} PARENT_SCOPE)
endfunction()

if(NOT absence)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
  include(images.cmake)
endif()
configure_file(hopper_images.cpp.in hopper_images.cpp @ONLY)
add_custom_target(hopper_images DEPENDS ${cubins})
add_dependencies(transformer_engine_rocm hopper_images)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/hopper_images.cpp
  TARGET_DIRECTORY transformer_engine_rocm PROPERTIES OBJECT_DEPENDS "${cubins}")
