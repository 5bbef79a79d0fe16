# Every target does its own set-up, from nothing but Python, make and a C compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
PIP := $(BIN)/python -m pip install --quiet
C_FILES = $(shell find native kernels dispatch tests -name '*.[ch]')

.PHONY: install demo test lint format test-peers test-packaging test-emulated test-sanitized test-release test-exhaustive test-recordings wheels bench clean

$(VENV)/.ready: requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) -r requirements-dev.txt
	touch $@

$(VENV)/.peers: $(VENV)/.ready
	$(PIP) torch==2.13.0
	$(PIP) transformers huggingface_hub tokenizers jinja2 gguf bitsandbytes pillow onnx onnxruntime \
		'dask[distributed]' expecttest onnxscript sentence-transformers peft accelerate
	$(PIP) pydantic loguru psutil mmh3 py-rust-stemmers requests click
	$(PIP) --no-deps mlxtend compressed-tensors fastembed magika piper-tts
	touch $@

# Only the C that changed is compiled again.
install: $(VENV)/.ready
	$(PIP) --no-build-isolation --no-deps --force-reinstall -Cbuild-dir=build/native $(if $(CI),-Csetup-args=-Dwerror=true) .

demo: install
	$(BIN)/python examples/tour.py
	$(BIN)/python examples/find_the_bug.py

test: install
	$(BIN)/python -m pytest -q -n 2

test-peers: install $(VENV)/.peers
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist loadfile -m peers

test-packaging: install
	$(PIP) build auditwheel patchelf abi3audit
	$(BIN)/python -m pytest -q -m packaging

# llama-cpp-python is compiled for this CPU, which takes several minutes the first time.
$(VENV)/.rivals: $(VENV)/.peers
	$(PIP) llama-cpp-python jax scikit-learn ctranslate2
	$(PIP) --no-deps openvino silero-vad rapidocr
	touch $@

test-recordings: install
	$(BIN)/python -m pytest -q tests/check/test_recordings.py -m recordings --recordings="$(or $(FOLDER),$(error name a FOLDER=))"

test-exhaustive: install $(VENV)/.rivals
	$(BIN)/python -m pytest -q -m exhaustive

# Needs Linux on x86-64, and micromamba.
wheels: $(VENV)/.ready
	$(PIP) ziglang==0.17.1 wheel auditwheel patchelf
	$(BIN)/python tools/build_wheels.py

# Every figure of docs/performance.md. `make bench BENCHES=traffic` runs one script.
BENCHES := traffic onnx_files models llm_1b llm accuracy training new_shapes kernel_families many_cores layers \
	against_eager cliffs scaling so400m mnist quantizers

bench: install $(VENV)/.rivals
	for name in $(BENCHES); do echo "== $$name"; $(BIN)/python bench/$$name.py || exit; done

# Needs Debian or Ubuntu on x86-64, and root the first time.
test-emulated: install
	bash tests/emulation/run.sh

test-sanitized: install
	bash tests/release/sanitizers.sh quick

# Each part is a target of its own, so `make -j2 test-release` runs two at a time, and one can be repeated.
WHEEL_TESTS := $(addprefix test-wheel-,linux arm windows macos)
SANITIZED_TESTS := $(addprefix test-sanitized-,address avx512 neon thread)
PORTABILITY_TESTS := $(addprefix test-portability-,oldest newest)
.PHONY: test-workflow $(WHEEL_TESTS) $(SANITIZED_TESTS) $(PORTABILITY_TESTS)

test-release: test-workflow $(WHEEL_TESTS) $(SANITIZED_TESTS) $(PORTABILITY_TESTS)

test-workflow:
	test -x build/actionlint/bin/actionlint || micromamba create -qy -p build/actionlint -c conda-forge actionlint
	build/actionlint/bin/actionlint

$(WHEEL_TESTS): test-wheel-%: wheels
	bash tests/release/wheels.sh $*

$(SANITIZED_TESTS): test-sanitized-%: install
	bash tests/release/sanitizers.sh $*

$(PORTABILITY_TESTS): test-portability-%: $(VENV)/.ready
	bash tests/release/portability.sh $*

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)

format: $(VENV)/.ready
	$(BIN)/ruff check --fix --select I,RUF022 .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(C_FILES)

clean:
	rm -rf build $(VENV)
