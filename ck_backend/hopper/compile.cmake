# cmake -P compile.cmake -- CUBIN NVCC ARGUMENTS...
# Compiles one image, and fails where the assembler reports that it lost the schedule.
set(cubin ${CMAKE_ARGV4})
math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE 5 ${last})
  list(APPEND command "${CMAKE_ARGV${index}}")
endforeach()

execute_process(
  COMMAND ${command} -std=c++20 --expt-relaxed-constexpr -cubin -gencode=arch=compute_90a,code=sm_90a
          -Xptxas=-v -o ${cubin}.new
  RESULT_VARIABLE failed OUTPUT_VARIABLE report ERROR_VARIABLE report)
file(WRITE ${cubin}.txt "${report}")
if(failed OR report MATCHES "Potential Performance Loss")
  message(FATAL_ERROR "${report}")
endif()
file(RENAME ${cubin}.new ${cubin})
