"""What C++14 allows and Metal 3.1 does not. The rest of the strictness comes from clang's flags and the headers."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .source import CompileError, Source

_FORBIDDEN_TOKENS = {
    r"\bdouble\b": "Metal has no 'double'",
    r"\blong\s+(?:unsigned\s+)?long\b|\b(?:0[xX][\da-fA-F]+|\d+)[uU]?(?:ll|LL)": "Metal has no 'long long'",
    r"\b(?:goto|new|try|catch|throw|virtual|typeid|dynamic_cast|register|thread_local|asm|__asm__)\b": (
        "Metal has no '{}'"
    ),
    r"(?<![=\s])\s*\bdelete\b": "Metal has no 'delete'",
    r"\b(?:kernel|vertex|fragment)\b": "'{}' is a keyword in Metal and cannot be a name",
    # After a parameter list, an address space qualifies a member function.
    r"(?<![)\s])(?<!\bconst)\s*\b(?:thread|threadgroup|device|constant)(?=\s*[=;,)[.])": (
        "'{}' is a keyword in Metal and cannot be a name"
    ),
    r"\b(?:_Float16|__bf16|__fp16|__int128|__declspec)\b": "'{}' is not part of Metal",
}

_ADDRESS_SPACE = re.compile(r"\b(?:thread|threadgroup|device|constant)\b")
_QUALIFIERS = {"const", "volatile", "constexpr", "static", "typename", "thread", "threadgroup", "device", "constant"}
_LOOK_BEHIND = 400  # characters: enough to cross a blanked line marker


@dataclass(frozen=True)
class Finding:
    """What a matcher found: its spelling, and the type that it bound to "type", as clang prints it."""

    spelling: str
    bound_type: str


def _pointee(declaration: str) -> str:
    """The words that qualify what the outermost pointer or reference refers to."""
    while (shorter := re.sub(r"<[^<>]*>", "", declaration)) != declaration:
        declaration = shorter
    return re.split(r"\*|&+", declaration)[-2:][0]


def _lacks_address_space(finding: Finding) -> bool:
    return not _ADDRESS_SPACE.search(_pointee(finding.spelling))


def _is_not_constant(finding: Finding) -> bool:
    return not re.search(r"\bconstant\b", finding.spelling.partition("=")[0])


def _deduced_another_space(finding: Finding) -> bool:
    says_thread = re.search(r"\bthread\b", _pointee(finding.spelling.partition("=")[0]))
    return bool(says_thread and re.search(r"\b__(?:global|local|private)\b", _pointee(finding.bound_type)))


@dataclass(frozen=True)
class Rule:
    """A clang-query matcher for something illegal. `confirm` settles from the spelling what the tree cannot."""

    message: str
    matcher: str
    confirm: Callable[[Finding], bool] = lambda _: True


def _any_of(matcher: str, *arguments: str) -> str:
    return "anyOf({})".format(", ".join(f'{matcher}("{argument}")' for argument in arguments))


_IS_FLOAT = 'hasType(hasCanonicalType(asString("float")))'
_IS_BFLOAT = f"hasType(hasCanonicalType({_any_of('asString', '__bf16', '__global __bf16', '__local __bf16')}))"
_IN_VECTOR = 'ofClass(hasName("::metal::vec"))'
_COPIES_OR_IS_BUILT_IN = f"""cxxMethodDecl(anyOf({_IN_VECTOR}, allOf(isImplicit(), anyOf(
    cxxConstructorDecl(isCopyConstructor()), cxxConstructorDecl(isMoveConstructor()),
    isCopyAssignmentOperator(), isMoveAssignmentOperator()))))"""
_VECTOR_ELEMENT = """anyOf(
    cxxOperatorCallExpr(hasOverloadedOperatorName("[]"),
                        callee(cxxMethodDecl(unless(isConst()), hasAncestor(namespaceDecl(hasName("::metal")))))),
    memberExpr(member(fieldDecl(hasParent(cxxRecordDecl(hasName("::simulator::Components")))))))"""
_WRITABLE_REFERENCE = "hasCanonicalType(lValueReferenceType(pointee(unless(isConstQualified()))))"
_OURS = "unless(isExpansionInSystemHeader())"

# Checked in the code as written.
SPELLING_RULES = (
    Rule("lambdas need Metal 3.2", f"lambdaExpr({_OURS})"),
    Rule("Metal has no derived classes", f"cxxRecordDecl({_OURS}, hasDirectBase(cxxBaseSpecifier()))"),
    Rule(
        "a local variable cannot be static",
        f'varDecl({_OURS}, isStaticLocal(), unless(hasAttr("attr::Section")))',
    ),
    Rule(
        "a program-scope or static member variable must be in the constant address space",
        f"varDecl({_OURS}, hasGlobalStorage(), unless(isStaticLocal()))",
        _is_not_constant,
    ),
    Rule(
        "a program-scope variable needs a constant initializer",
        f"""callExpr({_OURS}, unless(cxxOperatorCallExpr()), callee(functionDecl(unless(isConstexpr()))),
            hasAncestor(varDecl(hasGlobalStorage())))""",
    ),
    Rule("'half' and 'main' cannot be names in Metal", f'namedDecl({_OURS}, hasAnyName("half", "main"))'),
    Rule("a pointer must name an address space", f"pointerTypeLoc({_OURS})", _lacks_address_space),
    Rule("a reference must name an address space", f"referenceTypeLoc({_OURS})", _lacks_address_space),
    Rule(
        "an array parameter must name an address space",
        f"parmVarDecl({_OURS}, hasType(decayedType()))",
        _lacks_address_space,
    ),
)

# Checked in every template instantiation, with the conversions that the compiler inserts.
MEANING_RULES = (
    # Clang is told that `thread` contains the other spaces, since only then can it copy a struct out of them.
    Rule(
        "a pointer, a reference or the object of a member function cannot change address space",
        f"""castExpr({_OURS}, hasCastKind("CK_AddressSpaceConversion"), unless(implicitCastExpr(hasParent(expr(anyOf(
            cxxConstructExpr(hasDeclaration({_COPIES_OR_IS_BUILT_IN})),
            cxxOperatorCallExpr(callee({_COPIES_OR_IS_BUILT_IN})),
            memberExpr(member({_COPIES_OR_IS_BUILT_IN}))))))))""",
    ),
    # `thread` expands to nothing, so in `thread T&` clang would let T bring an address space along.
    Rule(
        "a thread pointer or reference cannot change address space through a deduced type",
        f"""varDecl({_OURS}, hasType(qualType(
            anyOf(hasCanonicalType(pointerType()), hasCanonicalType(referenceType())),
            hasCanonicalType(qualType().bind("type")))))""",
        _deduced_another_space,
    ),
    Rule(
        "nothing converts implicitly to bfloat",
        f"""implicitCastExpr({_OURS}, {_any_of("hasCastKind", "CK_FloatingCast", "CK_IntegralToFloating")},
            {_IS_BFLOAT}, unless(hasParent(explicitCastExpr())))""",
    ),
    Rule(
        "nothing converts implicitly to bfloat",
        f"""binaryOperator({_OURS}, hasAnyOperatorName("+=", "-=", "*=", "/="), hasLHS({_IS_BFLOAT}),
            unless(hasRHS({_IS_BFLOAT})))""",
    ),
    Rule(
        "bfloat converts implicitly to float only",
        f"""implicitCastExpr({_OURS}, {_any_of("hasCastKind", "CK_FloatingCast", "CK_FloatingToIntegral")},
            unless({_IS_FLOAT}), hasSourceExpression({_IS_BFLOAT}), unless(hasParent(explicitCastExpr())))""",
    ),
    Rule(
        "a vector element has no address, so no pointer or non-const reference can refer to it",
        f"""expr({_OURS}, {_VECTOR_ELEMENT}, anyOf(
            hasParent(unaryOperator(hasOperatorName("&"))),
            hasParent(varDecl(hasType({_WRITABLE_REFERENCE}))),
            hasParent(returnStmt(forCallable(functionDecl(returns({_WRITABLE_REFERENCE}))))),
            allOf(unless(hasType(isConstQualified())),
                  hasParent(callExpr(callee(functionDecl()), unless(cxxOperatorCallExpr()))))))""",
    ),
)

_TOTAL = re.compile(r"^\d+ match(?:es)?\.$", re.MULTILINE)
_RANGE = re.compile(r':\{(\d+):(\d+)-(\d+):(\d+)\}: note: "root" binds here')
_BOUND_TYPE = re.compile(r'^Binding for "type":\n(.*)', re.MULTILINE)


def query_commands() -> list[str]:
    def match(rules: tuple[Rule, ...]) -> list[str]:
        return ["match " + " ".join(rule.matcher.split()) for rule in rules]

    return [
        "set output diag",
        "enable output print",
        "set traversal IgnoreUnlessSpelledInSource",
        *match(SPELLING_RULES),
        "set traversal AsIs",
        *match(MEANING_RULES),
    ]


def token_violations(source: Source) -> Iterator[CompileError]:
    for pattern, message in _FORBIDDEN_TOKENS.items():
        for token in source.find(pattern):
            yield source.error(token.start(), message.format(token[0].strip()))


def tree_violations(source: Source, query_output: str) -> Iterator[CompileError]:
    """Reads clang-query's answers to `query_commands`: for each rule its matches, then their total."""
    all_rules = (*SPELLING_RULES, *MEANING_RULES)
    answers = _TOTAL.split(query_output)[:-1]
    if len(answers) < len(all_rules):
        raise RuntimeError(f"clang-query could not evaluate the rule {all_rules[len(answers)].message!r}")
    for rule, answer in zip(all_rules, answers, strict=True):
        for match in answer.split("\nMatch #"):
            if not (place := _RANGE.search(match)):
                continue  # one of clang's built-in declarations
            start, end = source.offset(int(place[1]), int(place[2])), source.offset(int(place[3]), int(place[4]))
            bound_type = _BOUND_TYPE.search(match)
            if rule.confirm(Finding(_spelling(source, start, end), bound_type[1] if bound_type else "")):
                yield source.error(start, rule.message)


def _spelling(source: Source, start: int, end: int) -> str:
    """The code in a range of clang's, with the leading qualifiers that such a range leaves out."""
    words_before = re.findall(r"\w+|\S", source.code[max(start - _LOOK_BEHIND, 0) : start])
    qualifiers = itertools.takewhile(_QUALIFIERS.__contains__, reversed(words_before))
    return " ".join([*qualifiers, source.code[start:end]])
