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
	$(PIP) transformers huggingface_hub tokenizers safetensors jinja2 gguf bitsandbytes pillow onnx onnxruntime \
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
	$(PIP) llama-cpp-python jax scikit-learn
	$(PIP) --no-deps openvino
	touch $@

test-recordings: install
	$(BIN)/python -m pytest -q tests/check/test_recordings.py -m recordings --recordings="$(or $(FOLDER),$(error name a FOLDER=))"

test-exhaustive: install $(VENV)/.rivals
	$(BIN)/python -m pytest -q -m exhaustive

# Needs Linux on x86-64, and micromamba.
wheels: $(VENV)/.ready
	$(PIP) ziglang==0.17.1 wheel auditwheel patchelf
	$(BIN)/python tools/build_wheels.py

bench: install $(VENV)/.rivals
	$(BIN)/python bench/all_peers.py --against all --html build/bench.html --json > build/bench.json
	$(BIN)/python bench/figures.py build/bench.json
	for name in cliffs scaling layers new_shapes llm so400m mnist models training accuracy llm_1b against_eager many_cores; do $(BIN)/python bench/$$name.py || exit; done

# Needs Debian or Ubuntu on x86-64, and root the first time.
test-emulated: install
	bash tests/emulation/run.sh

test-sanitized: install
	bash tests/release/sanitizers.sh quick

test-release: install wheels
	test -x build/actionlint/bin/actionlint || micromamba create -qy -p build/actionlint -c conda-forge actionlint
	build/actionlint/bin/actionlint
	for system in linux arm windows macos; do bash tests/release/wheels.sh $$system || exit; done
	for mode in address avx512 neon thread; do bash tests/release/sanitizers.sh $$mode || exit; done
	bash tests/release/portability.sh oldest
	bash tests/release/portability.sh newest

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
