add_subdirectory(cpu)
add_subdirectory(amd)
add_subdirectory(hopper)
