target_sources(transformer_engine_rocm PRIVATE backend.cpp loader.cpp translation.cpp)

# The sources are installed so that the plug-in can be compiled later, too.
install(DIRECTORY plugin/ DESTINATION lib/libaotriton.plugin PATTERN __pycache__ EXCLUDE)

set(AOTRITON_PATH "" CACHE PATH "An installation of AMD's libaotriton to compile the plug-in for")
if(NOT AOTRITON_PATH)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
set(plugin ${CMAKE_CURRENT_BINARY_DIR}/plugin.so)
# At every build, because the installation may have changed.
add_custom_target(libaotriton_plugin ALL
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/plugin/build.py ${AOTRITON_PATH} ${plugin}
          --compiler ${CMAKE_CXX_COMPILER}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  COMMENT "Compiling the plug-in for ${AOTRITON_PATH}"
  VERBATIM)
install(FILES ${plugin} DESTINATION lib/libaotriton.plugin)
