# make wheel            manylinux wheels for x86-64, and the source distribution, in dist/
# make wheel-arm        the manylinux wheel for Arm, cross-compiled
# make wheel-windows    the wheel for Windows, cross-compiled
# make compile-macos    the core and its module for macOS on Arm, which nothing here can run
# make test-arm-wheel   a sample of the tests on the Arm wheel, under QEMU
# make test-wine        the kernel tests, a sample of the others and a real model on the Windows wheel, under Wine
#
# They need x86-64 Linux and micromamba, with which they put compilers and Pythons from conda-forge into build/.

.PHONY: wheel sdist wheel-arm wheel-windows compile-macos test-arm-wheel test-wine

B := $(CURDIR)/build
# $(call conda,packages): makes the target's folder an environment.
conda = micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$(CURDIR)/$(@D)" $(1)
TOOLS := $(B)/python3.12/bin
UV := "$(TOOLS)/uv"

.PRECIOUS: build/python%/.made
build/python%/.made:
	$(call conda,python=$* uv)
	$(@D)/bin/uv pip install -q --python $(@D)/bin/python scikit-build-core nanobind cmake ninja auditwheel patchelf
	@touch $@

build/python3.12/.zig: build/python3.12/.made
	$(UV) pip install -q --python "$(TOOLS)/python" "$$(grep -o 'ziglang==[0-9.]*' pyproject.toml)"
	@touch $@

# The kernels are tuned with GCC, which this one is, but with the headers and libraries of glibc 2.28.
GCC_64 := 12
GCC_aarch64 := 14
.PRECIOUS: build/gcc-%/.made
build/gcc-%/.made:
	$(call conda,gxx_impl_linux-$*=$(GCC_$*) sysroot_linux-$*=2.28)
	@# Or the module would look for libraries in this folder, wherever it is installed.
	sed -i 's|%{!static:-rpath [^}]*}||' $(@D)/lib/gcc/*/*/specs
	@touch $@

# $(call build_wheel,Python's version,folder in build/,options)
build_wheel = rm -rf build/$(2)/wheel && PATH="$(B)/python$(1)/bin:$$PATH" CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
	$(UV) build --wheel --no-build-isolation --python "$(B)/python$(1)/bin/python" -o build/$(2)/wheel \
	-C build-dir=build/$(2) $(3)

# $(call manylinux,Python's version,conda's name of the processor,Linux's name,options)
# Old systems lack this libstdc++, so the module has a private copy.
manylinux = export CXX="$(B)/gcc-$(2)/bin/$(3)-conda-linux-gnu-g++" \
	LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL" && \
	$(call build_wheel,$(1),wheel-$(3)-$(1),$(4)) && \
	PATH="$(TOOLS):$$PATH" auditwheel repair -w dist build/wheel-$(3)-$(1)/wheel/*.whl

sdist: build/python3.12/.made
	$(UV) build -q --sdist --no-build-isolation --python "$(TOOLS)/python" -o dist

# nanobind can keep to the stable ABI from 3.12 on, so 3.11 has a wheel of its own.
wheel: sdist build/python3.11/.made build/gcc-64/.made
	$(call manylinux,3.11,64,x86_64)
	$(call manylinux,3.12,64,x86_64)

# The stable ABI's headers are the same for every 64-bit Unix, so this machine's serve.
wheel-arm: build/python3.12/.made build/gcc-aarch64/.made
	$(call manylinux,3.12,aarch64,aarch64,-C wheel.tags=cp312-abi3-linux_aarch64 \
		-C cmake.define.CMAKE_SYSTEM_NAME=Linux -C cmake.define.CMAKE_SYSTEM_PROCESSOR=aarch64)

compile-macos: build/python3.12/.zig
	$(call build_wheel,3.12,macos,-C wheel.tags=cp312-abi3-macosx_13_0_arm64 -C install.strip=false \
		-C cmake.toolchain-file=platforms/zig.cmake -C cmake.define.OUTRIDER_TARGET=macos \
		-C cmake.build-type=None -C cmake.define.CMAKE_CXX_FLAGS="-O0 -g0 -fno-sanitize=undefined")

WINDOWS := $(B)/windows-python

build/windows-python/.made:
	$(call conda,--platform win-64 python=3.12)
	@touch $@

wheel-windows: build/python3.12/.zig build/windows-python/.made
	$(call build_wheel,3.12,windows,-C wheel.tags=cp312-abi3-win_amd64 -C install.strip=false \
		-C cmake.toolchain-file=platforms/zig.cmake -C cmake.define.OUTRIDER_TESTS=ON \
		-C cmake.define.Python_INCLUDE_DIR="$(WINDOWS)/include" -C cmake.define.SKBUILD_SOSABI= \
		-C cmake.define.Python_LIBRARY="$(WINDOWS)/libs/python312.lib" \
		-C cmake.define.Python_SABI_LIBRARY="$(WINDOWS)/libs/python3.lib")
	mkdir -p dist && cp build/windows/wheel/*.whl dist/

# Tests

# $(call install,uv's name of the platform,site-packages,wheel)
install = $(UV) pip install -q --python "$(TOOLS)/python" --python-platform $(1) --target $(2) --group emulated \
	--only-binary :all: --reinstall-package outrider "$$(echo $(3))[serve]"
SAMPLE := tests/models/test_goldens.py -m "not slow and not hub" -k "not torch"
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# Wine's own C library lacks functions that NumPy calls, so Python's copy is used. Its WMI crashes `platform`.
# That Python cannot start if its output is one of Linux's files, hence the pipe.
WINE := WINEPREFIX="$(B)/wine" WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,wbemprox,winedbg.exe=" \
	HF_HUB_ETAG_TIMEOUT=300 HF_HOME="Z:$${HF_HOME:-$$HOME/.cache/huggingface}" \
	bash -o pipefail -c 'wine "$$@" 2>&1 | cat' wine

WINE_SAMPLE := tests/test_system.py tests/backends/test_packed_cache.py tests/checkpoints/test_names.py

build/windows-python/bcryptprimitives.dll: platforms/wine/bcryptprimitives.c build/python3.12/.zig build/windows-python/.made
	"$(TOOLS)/python" -m ziglang cc -target x86_64-windows-gnu -O2 -shared $< -o $@

test-wine: wheel-windows build/windows-python/bcryptprimitives.dll
	$(call install,windows,"$(WINDOWS)/Lib/site-packages",dist/*-win_amd64.whl)
	cp platforms/wine/sitecustomize.py "$(WINDOWS)/Lib/site-packages"
	$(WINE) winecfg -v win10
	$(WINE) build/windows/tests/core/test_kernels.exe \
		$$($(WINE) "$(WINDOWS)/python.exe" -c "from outrider import _core; print(*_core.instruction_sets(), end='')")
	$(WINE) "$(WINDOWS)/python.exe" -X utf8 -m pytest -q $(SAMPLE) $(WINE_SAMPLE)
	$(WINE) "$(WINDOWS)/python.exe" platforms/main_job.py $(MODEL) "Z:$(WINDOWS)/python.exe" -m outrider

ARM := $(B)/arm-python
ARM_SAMPLE := tests/models/test_lossless_fixtures.py

build/arm-python/.made:
	$(call conda,--platform linux-aarch64 python=3.12)
	@touch $@

# On the compiler's own glibc 2.28, which only llguidance is too new for. QEMU is slow, so the heavy cases are left out.
test-arm-wheel: wheel-arm build/arm-python/.made
	$(call install,aarch64-manylinux_2_31,"$(ARM)/lib/python3.12/site-packages",dist/*_aarch64.whl)
	qemu-aarch64 -cpu max,sve=off,pauth=off -L "$(B)/gcc-aarch64/aarch64-conda-linux-gnu/sysroot" "$(ARM)/bin/python" \
		-m pytest -q $(SAMPLE) $(ARM_SAMPLE) -m "not slow and not heavy"
