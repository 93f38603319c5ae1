"""The grammar of `.tile` files: the part of Python's that the language has."""

GRAMMAR = r"""
module: (_NEWLINE | _statement)*

_statement: _line | function | conditional | loop
_line: _small (";" _small)* ";"? _NEWLINE
_small: expression_statement | assignment | augmented | annotated | return_ | assert_ | word | import_ | import_from
suite: _line | _NEWLINE _INDENT _statement+ _DEDENT

expression_statement: expressions
assignment: expressions ("=" expressions)+
augmented: expressions AUGMENT expressions
annotated: expressions ":" expression ["=" expressions]
return_: "return" [expressions]
assert_: "assert" expression ["," expression]
!word: "pass" | "break" | "continue"
import_: "import" alias ("," alias)*
import_from: "from" [beside] dotted "import" (alias ("," alias)* | "(" alias ("," alias)* ","? ")" | everything)
alias: dotted ["as" NAME]
beside: "."
everything: "*"
dotted: NAME ("." NAME)*

function: decorator* header suite
decorator: "@" expression _NEWLINE
header: "def" NAME "(" parameters ")" ["->" expression] ":"
parameters: (_parameter ("," _parameter)* ","?)?
_parameter: parameter | marker
parameter: NAME [":" expression] ["=" expression]
!marker: "*" | "/"
conditional: "if" expression ":" suite [otherwise]
?otherwise: "elif" expression ":" suite [otherwise] -> conditional
    | "else" ":" suite
loop: "for" targets "in" expressions ":" suite

?targets: primary | primary (("," primary)+ ","? | ",") -> tuple_
?expressions: expression | expression (("," expression)+ ","? | ",") -> tuple_
?expression: disjunction
    | disjunction "if" disjunction "else" expression -> choice
    | "lambda" lambda_parameters ":" expression -> lambda_
lambda_parameters: (lambda_parameter ("," lambda_parameter)* ","?)?
lambda_parameter: NAME ["=" expression]
?disjunction: conjunction ("or" conjunction)*
?conjunction: negation ("and" negation)*
!?negation: comparison | "not" negation -> unary
?comparison: bit_or (comparator bit_or)*
!comparator: "<" | ">" | "<=" | ">=" | "==" | "!=" | "in" | "not" "in" | "is" | "is" "not"
!?bit_or: bit_xor | bit_or "|" bit_xor -> binary
!?bit_xor: bit_and | bit_xor "^" bit_and -> binary
!?bit_and: shift | bit_and "&" shift -> binary
!?shift: sum | shift ("<<" | ">>") sum -> binary
!?sum: product | sum ("+" | "-") product -> binary
!?product: signed | product ("*" | "/" | "//" | "%" | "@") signed -> binary
!?signed: power | ("+" | "-" | "~") signed -> unary
!?power: primary | primary "**" signed -> binary

?primary: atom
    | primary "." NAME -> attribute
    | primary "[" indices "]" -> subscript
    | primary "(" (_argument ("," _argument)* ","?)? ")" -> call
    | primary generator -> call
_argument: expression | keyword
keyword: expression "=" expression
?indices: index | index (("," index)+ ","? | ",") -> tuple_
?index: expression | [expression] ":" [expression] [":" [expression]] -> slice_

?atom: NAME -> name
    | NUMBER -> number
    | STRING+ -> string
    | singleton
    | generator
    | "(" expression ")" -> group
    | "(" (expression (("," expression)+ ","? | ","))? ")" -> tuple_
    | "[" (expression ("," expression)* ","?)? "]" -> list_
    | "[" expression clause+ "]" -> comprehension
!singleton: "None" | "True" | "False" | "..."
generator: "(" expression clause+ ")"
clause: "for" targets "in" disjunction ("if" disjunction)*

AUGMENT.2: /(\*\*|\/\/|<<|>>|[-+*\/%@&|^])=/
NAME: /(?:[A-Za-z_]|[^\x00-\x7f])(?:\w|[^\x00-\x7f])*/
NUMBER.2: /0[xXoObB][0-9a-fA-F_]+|([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9][0-9_]*)?/
STRING.2: /[rRuU]?("{3}(\\.|[^\\])*?"{3}|'{3}(\\.|[^\\])*?'{3}|"(\\.|[^\\"\n])*"|'(\\.|[^\\'\n])*')/s
_NEWLINE: /(\n[\t \f]*(#[^\n]*)?)+/

%ignore /[\t \f]+/
%ignore /\\\n/
%ignore /#[^\n]*/
%declare _INDENT _DEDENT
"""
