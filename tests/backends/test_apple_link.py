"""Plants faults for `make apple-link` to catch. The real extension is built by that target, not here."""

import shutil
import tempfile
from pathlib import Path

import pytest
from apple_link import api_check, declarations, link_check, macho, stubs
from apple_link.compilers import NEW, OLD
from apple_link.locations import APPLE_HEADERS, PACKAGES, WORKSPACE, torch_folder, torch_releases

pytestmark = pytest.mark.skipif(not PACKAGES.exists(), reason="needs what `make apple-link` fetches, on Linux")

# The least that passes: it sends a selector, calls into PyTorch, and starts a parallel region.
EXTENSION = {
    "metal/bind.mm": """
        #import <Metal/Metal.h>
        namespace at::mps { class MPSStream* getCurrentMPSStream(); }
        void* bind(id<MTLComputeCommandEncoder> encoder, id<MTLBuffer> buffer, MTLCompileOptions* options) {
          [options setFastMathEnabled:NO];
          [encoder setBuffer:buffer offset:0 atIndex:0];
          return at::mps::getCurrentMPSStream();
        }
    """,
    "cpu/fill.cpp": """
        #include <omp.h>
        void fill(int* values) {
          #pragma omp parallel
          values[omp_get_thread_num()] = 1;
        }
    """,
}


@pytest.fixture(scope="module")
def sysroot(tmp_path_factory):
    return stubs.write_sysroot(tmp_path_factory.mktemp("sysroot"))


@pytest.fixture
def headers(tmp_path):
    return shutil.copytree(APPLE_HEADERS, tmp_path / "headers")


def planted(texts, right, wrong):
    changed = {name: text.replace(right, wrong) for name, text in texts.items()}
    assert changed != texts, f"there is no {right!r} to replace"
    return changed


def plant_in_headers(headers, right, wrong):
    for path, text in planted({path: path.read_text() for path in headers.glob("*/*.h")}, right, wrong).items():
        path.write_text(text)


@pytest.fixture
def faults_of(tmp_path, sysroot, headers):
    def check(files, clang=NEW):
        release, declared = torch_releases()[-1], declarations.read(headers)
        try:
            bundle = link_check.link(
                tmp_path / "objects", files, clang, torch_folder(release), sysroot, apple_headers=headers
            )
        except ImportError as error:
            return str(error)
        return "\n".join([*api_check.faults(declared), *link_check.faults(bundle, release, declared)])

    return check


@pytest.mark.parametrize("clang", [OLD, NEW], ids=lambda clang: clang.name)
def test_an_extension_without_a_fault_passes(faults_of, clang):
    assert faults_of(EXTENSION, clang) == ""


def as_by_homebrew(prefix):
    torch = prefix / "Cellar/pytorch/2/libexec/lib/python3.14/site-packages/torch"
    return torch, torch, prefix / "opt/libomp"


def as_by_conda_forge(prefix):
    return prefix / "lib/python3.12/site-packages/torch", prefix, prefix


@pytest.mark.parametrize("layout", [as_by_homebrew, as_by_conda_forge])
def test_a_torch_that_is_not_laid_out_as_a_wheel_links(tmp_path, sysroot, layout):
    """A layout gives Python's package, the prefix of PyTorch's C++ files, and that of OpenMP's."""
    wheel = torch_folder(torch_releases()[-1])
    files = EXTENSION | {"host/version.cpp": "#include <torch/headeronly/version.h>"}
    with tempfile.TemporaryDirectory(dir=WORKSPACE) as prefix:  # a hard link cannot leave its file system
        package, torch, openmp = layout(Path(prefix))
        for folder in (package, torch, openmp):
            for name in ("include", "lib"):
                (folder / name).mkdir(parents=True, exist_ok=True)
        (torch / "include/torch").symlink_to(wheel / "include/torch")
        for library in ("lib/libtorch_cpu.dylib", "lib/libc10.dylib"):
            (torch / library).hardlink_to(wheel / library)
            if package != torch:
                (package / library).symlink_to(torch / library)
        for name in ("include/omp.h", "lib/libomp.dylib"):
            (openmp / name).hardlink_to(wheel / name)
        bundle = link_check.link(tmp_path, files, NEW, package, sysroot)
    assert "___kmpc_fork_call" in macho.imports(bundle)["libomp"]


SOURCE_FAULTS = {
    "wrong selector": ("atIndex:", "index:", "'-setBuffer:offset:index:' not found"),
    "selector sent by name": (
        "setFastMathEnabled:NO",
        "performSelector:@selector(makeSafe)",
        "the selector makeSafe is sent, but",
    ),
    "newer than macOS 14": ("setFastMathEnabled:NO", "setMathMode:MTLMathModeSafe", "only available on macOS 15.0"),
    "symbol missing from torch": ("getCurrentMPS", "getPresentMPS", "undefined symbol: at::mps::getPresentMPSStream"),
    "symbol missing from libomp": (
        "#include <omp.h>",
        "int omp_get_thread_num();",
        "undefined symbol: omp_get_thread_num()",
    ),
    "no parallel region": ("#pragma omp parallel", "", "the CPU back end is serial"),
    "warning": ("values[", "int unused; values[", "-Werror,-Wunused-variable"),
}


@pytest.mark.parametrize(("right", "wrong", "message"), SOURCE_FAULTS.values(), ids=SOURCE_FAULTS)
def test_a_fault_in_the_source_is_caught(faults_of, right, wrong, message):
    assert message in faults_of(planted(EXTENSION, right, wrong))


def test_a_selector_wrong_in_source_and_header_alike_is_caught(faults_of, headers):
    plant_in_headers(headers, " offset:", " byteOffset:")
    faults = faults_of(planted(EXTENSION, " offset:", " byteOffset:"))
    assert "-[MTLComputeCommandEncoder setBuffer:byteOffset:atIndex:] is not in Apple's API" in faults


def test_a_class_that_metal_lacks_is_caught(faults_of):
    source = "#import <Metal/Metal.h>\n@interface MTLOptions : NSObject\n@end\nid make() { return [MTLOptions new]; }"
    assert "undefined symbol: OBJC_CLASS_$_MTLOptions" in faults_of(EXTENSION | {"metal/make.mm": source})


def test_an_extension_without_its_metal_half_is_caught(faults_of):
    assert "the Metal back end is missing" in faults_of({"cpu/fill.cpp": EXTENSION["cpu/fill.cpp"]})


def test_a_symbol_left_for_the_loader_is_caught(faults_of, monkeypatch):
    monkeypatch.setenv("CCC_OVERRIDE_OPTIONS", "#+-Qunused-arguments +-Wl,-undefined,dynamic_lookup")
    assert "left undefined until" in faults_of(planted(EXTENSION, "getCurrentMPS", "getPresentMPS"))


def test_a_library_that_a_mac_lacks_is_caught(faults_of, monkeypatch, sysroot, tmp_path):
    stub = tmp_path / "libextra.tbd"
    stub.write_text((sysroot / "usr/lib/libobjc.tbd").read_text().replace("/usr/lib/libobjc.A", "/opt/libextra"))
    monkeypatch.setenv("CCC_OVERRIDE_OPTIONS", f"#+-Qunused-arguments +-Wl,{stub}")
    assert "/opt/libextra.dylib comes with neither macOS nor PyTorch" in faults_of(EXTENSION)


TOO_NEW = {
    "language": "struct Pair { int a, b; };\nPair pair(1, 2);",
    "library": "#include <memory>\nauto bytes = std::make_unique_for_overwrite<char[]>(8);",
}


@pytest.mark.parametrize("source", TOO_NEW.values(), ids=TOO_NEW)
def test_cpp20_that_an_old_toolchain_lacks_is_caught(faults_of, source):
    files = EXTENSION | {"host/recent.cpp": source}
    assert faults_of(files, NEW) == ""
    assert "host/recent.cpp:2:" in faults_of(files, OLD)


DECLARATION_FAULTS = {
    "enum value": ("TypeInt = 29", "TypeInt = 30", ["is 30, but metal-cpp has 29", "is 30, but pyobjc has 29"]),
    "enum name": ("MTLDataTypeInt ", "MTLDataTypeInt32 ", ["MTLDataTypeInt32 is 29, but metal-cpp has None"]),
    "enum type": ("MTLMathMode : NSInteger", "MTLMathMode : int", ["based on int, but metal-cpp has NSInteger"]),
    "parameter type": ("offset:(NSUInteger)", "offset:(uint32_t)", ["but metal-cpp has", "but pyobjc has"]),
    "parameter class": ("setBuffer:(id<MTLBuffer>)", "setBuffer:(id<MTLLibrary>)", ["but metal-cpp has"]),
    "result type": ("NSUInteger threadExecutionWidth", "float threadExecutionWidth", ["metal-cpp has", "pyobjc has"]),
    "struct layout": ("width, height, depth;", "height, width, depth;", ["MTLSize is laid out as"]),
    "owner": ("NSUInteger length;", "NSUInteger threadExecutionWidth;", ["-[MTLBuffer threadExecutionWidth] is not"]),
    "class method": ("- (void)setConstantValue:", "+ (void)setConstantValue:", ["but metal-cpp has -["]),
    "Foundation": ("stringWithUTF8String:", "stringWithUtf8String:", ["+[NSString stringWithUtf8String:] is not"]),
}


@pytest.mark.parametrize(("right", "wrong", "messages"), DECLARATION_FAULTS.values(), ids=DECLARATION_FAULTS)
def test_a_wrong_declaration_is_caught(headers, right, wrong, messages):
    plant_in_headers(headers, right, wrong)
    faults = "\n".join(api_check.faults(declarations.read(headers)))
    assert [message for message in messages if message not in faults] == [], faults
