find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(ck_cpu OBJECT
  backend.cpp
  work/mask.cpp
  work/padding.cpp
  work/relay.cpp
  work/schedule.cpp
  work/threads.cpp
  isa/portable.cpp)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512_bf16 ${avx512} -mavx512bf16)
  set(amx ${avx512_bf16} -mamx-tile -mamx-bf16)
  # Narrowest first: of the copies of an inline function, the linker keeps the first.
  foreach(isa avx2 avx512 avx512_bf16 amx)
    target_sources(ck_cpu PRIVATE isa/${isa}.cpp)
    set_source_files_properties(isa/${isa}.cpp PROPERTIES COMPILE_OPTIONS "${${isa}}")
  endforeach()
  target_compile_definitions(ck_cpu PRIVATE NVTE_CPU_X86_KERNELS)
endif()

# Both passes must round a score alike, so only explicit multiply-adds are fused. Every build type
# optimises, which keeps shared helpers from being emitted with wide instructions.
target_compile_options(ck_cpu PRIVATE -O2 -ffp-contract=off -fno-math-errno)
target_include_directories(ck_cpu PRIVATE
  . ${PROJECT_SOURCE_DIR}/common ${PROJECT_SOURCE_DIR}/common/include)
target_link_libraries(ck_cpu PRIVATE OpenMP::OpenMP_CXX)

target_sources(transformer_engine_rocm PRIVATE $<TARGET_OBJECTS:ck_cpu>)
