# Runs MODULE once for each architecture, and installs what it writes as lib/NAME.images.
# The images depend on the caller's images/*.py, on build_tools, and on any further patterns.
function(nvte_add_images name module architectures)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
  file(GLOB sources CONFIGURE_DEPENDS images/*.py ${PROJECT_SOURCE_DIR}/build_tools/*.py ${ARGN})
  set(images ${CMAKE_CURRENT_BINARY_DIR}/${name}.images)
  foreach(architecture IN LISTS architectures)
    add_custom_command(
      OUTPUT ${images}/${architecture}/index.txt
      COMMAND ${Python_EXECUTABLE} -m ${module} --arch ${architecture} --output ${images}
      DEPENDS ${sources}
      WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
      COMMENT "Compiling the ${architecture} ${name} kernels"
      VERBATIM)
    add_custom_target(${name}_images_${architecture} ALL DEPENDS ${images}/${architecture}/index.txt)
    install(DIRECTORY ${images}/${architecture} DESTINATION lib/${name}.images)
  endforeach()
endfunction()
