"""That aotload.h and the library agree: in names, types, numbers, options and version."""

import ctypes
import re
import subprocess

import pytest

from installation import COMPILERS, DEMO, ROOT, Installation, run

RUST = "".join(it.read_text() for it in sorted((ROOT / "loader/c/src").glob("*.rs")))
PARAMETER = re.compile(r"(\w+): ([^,]+)")
FUNCTIONS = {
    name: (PARAMETER.findall(parameters), result or "()")
    for name, parameters, result in re.findall(
        r'extern "C" fn (aotload_\w+)\(([^)]*)\)(?: -> (\S+))? \{', RUST
    )
}
PLAIN_TYPES = {
    "()": "void",
    "c_void": "void",
    "c_int": "int",
    "usize": "size_t",
    "i64": "int64_t",
    "u32": "uint32_t",
    "Text": "const char *",
    "DLManagedTensorVersioned": "struct DLManagedTensorVersioned",
}


def c_type(rust: str) -> str:
    if found := re.fullmatch(r"(?:Ref|List)<(.*)>|\*const (.*)", rust):
        return f"{c_type(found[1] or found[2])} const *"
    if found := re.fullmatch(r"(?:Mut|Out)<(.*)>|\*mut (.*)", rust):
        return f"{c_type(found[1] or found[2])} *"
    if found := re.search(
        rf'type {rust} = Option<unsafe extern "C" fn\((.*)\)(?: -> (.*))?>;', RUST
    ):
        parameters = ", ".join(map(c_type, found[1].split(", ")))
        return f"__typeof__({c_type(found[2] or '()')} (*)({parameters}))"
    return PLAIN_TYPES.get(rust) or f"aotload_{rust.lower()}"


def disagreements(header: str) -> str:
    """The compiler judges the Rust source's types and numbers, declared again after the header."""
    lines = [header]
    for name, (parameters, result) in FUNCTIONS.items():
        types = ", ".join(c_type(it) for _, it in parameters)
        lines.append(f"{c_type(result)} {name}({types or 'void'});")
    kinds = re.findall(r"(\w+) = (\d+),", RUST.split("pub enum Kind {")[1].split("}")[0])
    for kind, number in kinds:
        name = "AOTLOAD_ERROR" + re.sub("([A-Z])", r"_\1", kind).upper()
        lines.append(f"typedef char {kind}[{name} == {number} ? 1 : -1];")
    command = [*COMPILERS[".c"], "-fsyntax-only", "-xc", "-"]
    found = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True).stderr
    if len(kinds) != len(re.findall(r"AOTLOAD_ERROR_\w+ =", header)):
        found += "the kinds of error differ"
    declared = re.findall(r"^(?!typedef)\w.*\b(aotload_\w+)\(([^)]*)\);", header, re.MULTILINE)
    names = {name: re.findall(r"[ *](\w+)(?:,|$)", parameters) for name, parameters in declared}
    defined = {name: [it for it, _ in parameters] for name, (parameters, _) in FUNCTIONS.items()}
    return found + " ".join(it for it in names | defined if names.get(it) != defined.get(it))


@pytest.fixture
def header(installed: Installation) -> str:
    return (installed.prefix / "include/aotload.h").read_text()


@pytest.fixture
def library(installed: Installation) -> ctypes.CDLL:
    library = ctypes.CDLL(str(installed.prefix / "lib/libaotload.so"))
    for name, (_, result) in FUNCTIONS.items():
        types = {"Text": ctypes.c_char_p, "c_int": ctypes.c_int, "()": None}
        getattr(library, name).restype = types.get(result, ctypes.c_void_p)
    return library


def message(library: ctypes.CDLL, error: int | None) -> str:
    return str(library.aotload_error_message(ctypes.c_void_p(error)).decode())


def test_the_header_declares_what_the_source_defines(header: str) -> None:
    assert disagreements(header) == ""


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("size_t input_count", "int input_count"),
        ("size_t *inputs, size_t *outputs", "size_t *outputs, size_t *inputs"),
        ("uint32_t token", "uint64_t token"),
        ("const aotload_info *info, size_t *count", "const aotload_model *info, size_t *count"),
        ("AOTLOAD_ERROR_IO = 2", "AOTLOAD_ERROR_IO = 20"),
        ("void aotload_info_free(aotload_info *info);", ""),
        ("void aotload_info_free(", "void aotload_absent(void);\nvoid aotload_info_free("),
    ],
)
def test_a_changed_header_is_noticed(header: str, right: str, wrong: str) -> None:
    assert disagreements(header.replace(right, wrong))


@pytest.mark.parametrize(("name", "table"), [("libaotload.so", "-D"), ("libaotload.a", "-g")])
def test_only_those_functions_are_exported(installed: Installation, name: str, table: str) -> None:
    path = installed.prefix / "lib" / name
    defined = re.findall(r"^\w+ \w (\S+)$", run("nm", table, "--defined-only", path), re.MULTILINE)
    assert sorted(defined) == sorted(FUNCTIONS)
    # It is compiled together with the Python module.
    assert not re.search(r" _?Py", run("nm", table, "--undefined-only", path))


def test_the_versions_agree(header: str, library: ctypes.CDLL, installed: Installation) -> None:
    version = ".".join(re.findall(r"#define AOTLOAD_VERSION_\w+ (\d+)", header))
    assert [version, version.encode()] == [
        *installed.pkg_config("--modversion"),
        library.aotload_version(),
    ]


def test_the_element_types_agree(header: str, library: ctypes.CDLL) -> None:
    """A message tells what the library calls each number."""
    listed = re.findall(r"AOTLOAD_((?:U?INT|B?FLOAT|COMPLEX|BOOL)\w*) = (\d+)", header)
    model, weight, known = ctypes.c_void_p(), ctypes.c_void_p(), {}
    assert not library.aotload_model_load(bytes(DEMO), None, ctypes.byref(model))
    assert not library.aotload_model_read_constant(model, b"norm.weight", ctypes.byref(weight))
    for number in range(-1, 100):
        error = library.aotload_tensor_copy_to(weight, None, number, ctypes.c_size_t(0))
        if found := re.match(r"the buffer has 0 of (\w+),", message(library, error)):
            known[found[1].upper()] = str(number)
    assert known == dict(listed)


def test_the_header_lists_the_options_that_each_function_takes(
    header: str, library: ctypes.CDLL
) -> None:
    def listed(function: str) -> set[str]:
        comment = header.split(f"*{function}(")[0].rsplit("/*", 1)[1]
        return set(", ".join(re.findall(r"^ \*   (\w+(?:, \w+)*)", comment, re.M)).split(", "))

    def taken(error: int) -> set[str]:
        return set(message(library, error).split(" here, only ")[1].split(", "))

    options, engine, made = (ctypes.c_void_p() for _ in range(3))
    assert not library.aotload_options_new(ctypes.byref(options))
    assert not library.aotload_options_set(options, b"absent", b"")
    assert not library.aotload_engine_load(bytes(DEMO), None, ctypes.byref(engine))
    of_model = listed("aotload_model_load")
    assert taken(library.aotload_model_load(bytes(DEMO), options, ctypes.byref(made))) == of_model
    of_engine = listed("aotload_engine_load") | of_model - {
        "runners",
        "defer_weights",
        "check_inputs",
        "trust_inputs",
        "allow_small_sizes",
    }
    assert taken(library.aotload_engine_load(bytes(DEMO), options, ctypes.byref(made))) == of_engine
    error = library.aotload_engine_generate(engine, b"", options, None, None, None)
    assert taken(error) == listed("aotload_engine_generate")


@pytest.mark.parametrize("name", [it for it in FUNCTIONS if FUNCTIONS[it][1] == "Mut<Error>"])
def test_null_and_an_object_of_another_type_are_errors(library: ctypes.CDLL, name: str) -> None:
    function, ((first, kind), *others) = getattr(library, name), FUNCTIONS[name][0]
    error = function(None, *[None] * len(others))
    assert message(library, error).endswith(" is NULL")
    if re.fullmatch(r"(Ref|Mut)<\w+>", kind):
        room = [ctypes.byref(ctypes.c_void_p()) if "Out<" in it else None for _, it in others]
        error = function(ctypes.c_void_p(error), *room)
        assert message(library, error).startswith(f"{first} is not an aotload_")
