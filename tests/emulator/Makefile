# Builds the stand-in libamdhip64. toolchain.py runs this and gives it its variables.
SOURCES := $(wildcard common/*.cpp device/*.cpp isa/*.cpp) hip/hip_api.cpp
OBJECTS := $(SOURCES:%.cpp=$(OUTPUT)/%.o)
FLAGS := -std=c++20 -Wall -Wextra -Wno-missing-field-initializers -I. -isystem $(HIP_HEADERS) \
	-D__HIP_PLATFORM_AMD__
CODE_FLAGS := -O3 -fPIC -fvisibility=hidden -ffp-contract=off -fno-math-errno \
	$(if $(shell grep -sw -m1 avx2 /proc/cpuinfo),-march=x86-64-v3) \
	$(if $(shell grep -sw -m1 avx512vl /proc/cpuinfo),-march=x86-64-v4 -mprefer-vector-width=512)

$(OUTPUT)/libamdhip64.so: $(OBJECTS)
	$(CXX) -shared -Wl,-soname,libamdhip64.so -o $@.new $^ -lLLVM-22
	mv $@.new $@

$(OUTPUT)/%.o: %.cpp Makefile
	@mkdir -p $(@D)
	$(CMAKE_CXX_COMPILER_LAUNCHER) $(CXX) $(FLAGS) $(CODE_FLAGS) -MMD -MP -c -o $@ $<

.PHONY: check-abi
check-abi:
	$(CXX) $(FLAGS) -Wno-unused -I../../common -I../../common/include -fsyntax-only hip/abi_checks.cpp

-include $(OBJECTS:.o=.d)
