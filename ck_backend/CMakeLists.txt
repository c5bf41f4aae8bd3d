add_subdirectory(cpu)
add_subdirectory(amd)
