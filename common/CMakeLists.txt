find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(transformer_engine_rocm SHARED
  api/attention.cpp
  api/fused_attn.cpp
  api/layout.cpp
  api/tensor.cpp
  core/call_kind.cpp
  core/environment.cpp
  core/flags.cpp
  core/log.cpp
  core/needs.cpp
  core/routes.cpp
  core/selector.cpp
  core/table_file.cpp
  core/tables.cpp
  core/text.cpp
  core/validate.cpp
  core/validate_fp8.cpp
  core/validate_lengths.cpp
  core/validate_tensors.cpp)
add_library(transformer_engine_rocm::transformer_engine_rocm ALIAS transformer_engine_rocm)
target_include_directories(transformer_engine_rocm
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(transformer_engine_rocm PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
if(NVTE_SANITIZE)
  # Public, because a program must load the sanitizers' runtimes before this library.
  target_compile_options(transformer_engine_rocm INTERFACE ${NVTE_SANITIZER_FLAGS})
  target_link_options(transformer_engine_rocm PUBLIC ${NVTE_SANITIZER_FLAGS})
else()
  target_link_options(transformer_engine_rocm PRIVATE LINKER:--no-undefined)
endif()
set_source_files_properties(core/routes.cpp PROPERTIES COMPILE_DEFINITIONS
  "$<$<BOOL:${USE_FUSED_ATTN_CK}>:NVTE_WITH_CK>;$<$<BOOL:${USE_FUSED_ATTN_AOTRITON}>:NVTE_WITH_AOTRITON>")

add_subdirectory(amd)
add_subdirectory(layers)
add_subdirectory(runtime)
if(NVTE_BUILD_PYTHON)
  add_subdirectory(bindings)
endif()

include(CMakePackageConfigHelpers)
set(package_directory lib/cmake/transformer_engine_rocm)
set(version_file ${CMAKE_CURRENT_BINARY_DIR}/transformer_engine_rocm-config-version.cmake)
write_basic_package_version_file(${version_file} COMPATIBILITY AnyNewerVersion)
install(TARGETS transformer_engine_rocm EXPORT package LIBRARY DESTINATION lib)
install(EXPORT package NAMESPACE transformer_engine_rocm:: FILE transformer_engine_rocm-config.cmake
  DESTINATION ${package_directory})
install(FILES ${version_file} DESTINATION ${package_directory})
install(DIRECTORY include/ DESTINATION include)
install(DIRECTORY tables DESTINATION lib)
