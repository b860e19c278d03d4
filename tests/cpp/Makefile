# The C++ core's own tests under the sanitizers: `make -j2 -C tests/cpp`. `programs` only builds them.
# Needs the build requirement blosc2 in the Python on PATH.

ROOT := ../..
BUILD ?= $(ROOT)/build/sanitizers
BLOSC2 := $(shell python -c "import importlib.util as u; print(u.find_spec('blosc2').submodule_search_locations[0])")
CORE := $(filter-out csrc/bindings/% csrc/os/windows/%,$(patsubst $(ROOT)/%,%,$(shell find $(ROOT)/csrc -name '*.cpp')))
JPEG := $(wildcard /usr/include/jpeglib.h)
VARIANTS := address thread
TESTS := $(basename $(wildcard *_test.cpp))

# JOINED=1 compiles the core as one unit, which is quicker from scratch. These files stay apart,
# since their private names clash with another file's.
APART := csrc/ops/convert.cpp csrc/ops/image/kernels_avx2.cpp csrc/sources/arrays/gather.cpp \
	csrc/sources/records/array_record_shard.cpp csrc/storage/digest.cpp csrc/storage/highway_hash.cpp
OBJECTS := $(if $(JOINED),joined.o $(APART:.cpp=.o),$(CORE:.cpp=.o))

CXXFLAGS := -std=c++17 -Og -g1 -pthread -Wall -Wextra -Werror -fno-strict-aliasing -MMD \
	-I$(ROOT)/csrc -isystem $(BLOSC2)/include -DFASTLOADER_HAS_BLOSC2 $(if $(JPEG),-DHAS_LIBJPEG)
LDLIBS := $(wildcard $(BLOSC2)/lib*/libblosc2.a) -ldl $(if $(JPEG),-ljpeg)

# Compiled once, since parsing them takes a quarter of the build.
STANDARD_HEADERS := algorithm array atomic cmath deque functional map memory mutex optional set \
	stdexcept string system_error thread vector

address_FLAGS := -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
thread_FLAGS := -fsanitize=thread
release_FLAGS := -O3 -g0 -ffp-contract=off -fno-trapping-math

# Older sanitizer runtimes cannot place their shadow memory under a newer kernel's randomisation.
RUN := $(shell setarch -R true 2>/dev/null && echo setarch -R)

# These start no thread, so TSan has nothing to find in them.
UNTHREADED := arrow_rows_test operations_test portability_test records_fuzz_test
RUNS := $(filter-out $(UNTHREADED:%=thread/%),$(foreach variant,$(VARIANTS),$(TESTS:%=$(variant)/%)))

all: $(RUNS)
programs: $(RUNS:%=$(BUILD)/%)
.SECONDARY:

define rules
$(BUILD)/$1/standard.h.gch:
	@mkdir -p $$(@D)
	@printf '#include <%s>\n' $(STANDARD_HEADERS) >$(BUILD)/$1/standard.h
	@$(CXX) $(CXXFLAGS) $($1_FLAGS) -x c++-header $(BUILD)/$1/standard.h -o $$@

$(BUILD)/$1/%.o: $(ROOT)/%.cpp $(BUILD)/$1/standard.h.gch
	@mkdir -p $$(@D)
	@$(CXX) $(CXXFLAGS) $($1_FLAGS) -include $(BUILD)/$1/standard.h -c $$< -o $$@

$(BUILD)/$1/joined.o: $(CORE:%=$(ROOT)/%)
	@mkdir -p $$(@D)
	@printf '#include "%s"\n' $(sort $(patsubst csrc/%,%,$(filter-out $(APART),$(CORE)))) >$$(@:.o=.cpp)
	@$(CXX) $(CXXFLAGS) $($1_FLAGS) -Wno-subobject-linkage -c $$(@:.o=.cpp) -o $$@

$(BUILD)/$1/%_test: $(BUILD)/$1/tests/cpp/%_test.o $(OBJECTS:%=$(BUILD)/$1/%)
	@$(CXX) -pthread $($1_FLAGS) $$^ $(LDLIBS) -o $$@

$1/%_test: $(BUILD)/$1/%_test
	$(RUN) $$<
endef
$(foreach variant,$(VARIANTS),$(eval $(call rules,$(variant))))

-include $(wildcard $(BUILD)/*/*.d $(BUILD)/*/*/*/*.d $(BUILD)/*/*/*/*/*.d)
