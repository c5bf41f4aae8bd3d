# Builds the stand-in libcuda. toolchain.py runs this from the folder above, with its variables.
SOURCES := $(wildcard common/*.cpp hopper/*/*.cpp)
OBJECTS := $(SOURCES:%.cpp=$(OUTPUT)/%.o)
FLAGS := -std=c++20 -Wall -Wextra -Wno-missing-field-initializers -I. -isystem $(CUDA_HEADERS) \
	-fPIC -fvisibility=hidden -fwrapv -ffp-contract=off -fno-math-errno -fno-trapping-math \
	$(if $(shell grep -sw -m1 avx2 /proc/cpuinfo),-march=x86-64-v3) \
	$(if $(shell grep -sw -m1 avx512vl /proc/cpuinfo),-march=x86-64-v4 -mprefer-vector-width=512)

# Only the loops that take the time are worth a slower build.
OPTIMISATION := -O2
$(addprefix $(OUTPUT)/hopper/,isa/wgmma.o isa/lanewise.o device/warp.o): OPTIMISATION := -O3

$(OUTPUT)/libcuda.so.1: $(OBJECTS)
	$(CXX) -shared -Wl,-soname,libcuda.so.1 -o $@.new $^
	mv $@.new $@

$(OUTPUT)/%.o: %.cpp hopper/Makefile
	@mkdir -p $(@D)
	$(CMAKE_CXX_COMPILER_LAUNCHER) $(CXX) $(FLAGS) $(OPTIMISATION) -MMD -MP -c -o $@ $<

-include $(OBJECTS:.o=.d)
