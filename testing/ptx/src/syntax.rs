//! Parses directives and declarations, and leaves the meaning of instructions to the decoder.

use std::collections::HashMap;
use std::ops::Range;

use crate::Error;
use crate::memory::Window;
use crate::registers::SPECIAL_REGISTERS;
use crate::tokens::Tokens;

/// The most static shared memory that any device gives a block.
const SHARED_LIMIT: usize = 48 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Bits,
    Unsigned,
    Signed,
    Float,
    Predicate,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Type {
    pub kind: Kind,
    pub bits: u32,
}

impl Type {
    pub fn parse(name: &str) -> Option<Self> {
        let (kind, bits) = match name.split_at_checked(1)? {
            ("p", "red") => (Kind::Predicate, "1"),
            ("f", "32") => (Kind::Float, "32"),
            ("b", bits @ ("8" | "16" | "32" | "64")) => (Kind::Bits, bits),
            ("u", bits @ ("8" | "16" | "32" | "64")) => (Kind::Unsigned, bits),
            ("s", bits @ ("8" | "16" | "32" | "64")) => (Kind::Signed, bits),
            _ => return None,
        };
        Some(Self { kind, bits: bits.parse().ok()? })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Register {
    pub id: usize,
    pub bits: u32,
}

#[derive(Debug)]
pub(crate) enum Operand<'a> {
    Register(Register),
    Integer(u64),
    /// The bits of a single-precision literal.
    Float(u64),
    /// A label, a variable or the sink `_`.
    Name(&'a str),
    Address(Box<Operand<'a>>, u64),
    Vector(Vec<Operand<'a>>),
}

impl Operand<'_> {
    pub fn visit_registers(&self, visit: &mut impl FnMut(Register)) {
        match self {
            Self::Register(register) => visit(*register),
            Self::Address(base, _) => base.visit_registers(visit),
            Self::Vector(items) => items.iter().for_each(|item| item.visit_registers(visit)),
            Self::Integer(_) | Self::Float(_) | Self::Name(_) => {}
        }
    }
}

pub(crate) struct Statement<'a> {
    pub line: usize,
    /// The predicate, and the value that it must have.
    pub guard: Option<(Operand<'a>, bool)>,
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

/// The oldest device and ISA that a module is written for.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub architecture: u32,
    pub version: (u32, u32),
}

#[derive(Default)]
pub(crate) struct Entry<'a> {
    pub name: &'a str,
    pub parameters: Vec<Range<usize>>,
    pub shared_bytes: usize,
    pub local_bytes: usize,
    pub max_threads: Option<u32>,
    pub register_count: usize,
    /// The value of each variable's name: its address within its state space.
    pub variables: HashMap<&'a str, u64>,
    /// The statement that follows each label.
    pub labels: HashMap<&'a str, usize>,
    pub branch_tables: HashMap<&'a str, Vec<&'a str>>,
    pub statements: Vec<Statement<'a>>,
}

pub(crate) struct Source<'a> {
    pub target: Target,
    /// The module's `.const` and `.global` variables. Both are read-only here.
    pub constants: Vec<u8>,
    pub entries: Vec<Entry<'a>>,
}

pub(crate) fn parse(text: &str) -> Result<Source<'_>, Error> {
    let tokens = &mut Tokens::new(text);
    let mut source = Source { target: header(tokens)?, constants: Vec::new(), entries: Vec::new() };
    let mut variables = HashMap::new();
    while !tokens.peek().is_empty() {
        tokens.accept(".visible");
        match tokens.take() {
            ".entry" => source.entries.push(entry(tokens, variables.clone())?),
            space @ (".const" | ".global") => {
                let (name, place) = constant(tokens, &mut source.constants)?;
                let window = if space == ".global" { Window::Constants.to_generic() } else { 0 };
                variables.insert(name, window + Window::Constants.start() + place as u64);
            }
            other => return Err(tokens.error(format!("unknown directive `{other}`"))),
        }
    }
    Ok(source)
}

fn header(tokens: &mut Tokens) -> Result<Target, Error> {
    tokens.expect(".version")?;
    let version = tokens.take().split_once('.');
    let version = version.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    let version = version.ok_or_else(|| tokens.error("malformed version"))?;
    tokens.expect(".target")?;
    let architecture = tokens.take().strip_prefix("sm_").and_then(|digits| digits.parse().ok());
    let architecture = architecture.ok_or_else(|| tokens.error("unknown target"))?;
    tokens.expect(".address_size")?;
    tokens.expect("64")?;
    Ok(Target { architecture, version })
}

fn declared_type(tokens: &mut Tokens) -> Result<Type, Error> {
    let name = tokens.take();
    let found = name.strip_prefix('.').and_then(Type::parse);
    found.ok_or_else(|| tokens.error(format!("unknown type `{name}`")))
}

/// Parses a variable and places it at or after `end`. Also gives the size of its elements.
fn variable<'a>(
    tokens: &mut Tokens<'a>,
    end: usize,
) -> Result<(&'a str, Range<usize>, usize), Error> {
    let alignment = if tokens.accept(".align") { Some(tokens.size()?) } else { None };
    let element = declared_type(tokens)?.bits as usize / 8;
    if tokens.accept(".ptr") {
        tokens.accept(".global");
        tokens.expect(".align")?;
        tokens.size()?;
    }
    let name = tokens.take();
    let mut len = element;
    if tokens.accept("[") {
        len *= tokens.size()?;
        tokens.expect("]")?;
    }
    let start = end.checked_next_multiple_of(alignment.unwrap_or(element));
    match start {
        Some(start) if len > 0 && start + len <= Window::CAPACITY => {
            Ok((name, start..start + len, element))
        }
        _ => Err(tokens.error(format!("`{name}` has an impossible size or alignment"))),
    }
}

fn constant<'a>(tokens: &mut Tokens<'a>, data: &mut Vec<u8>) -> Result<(&'a str, usize), Error> {
    let (name, place, element) = variable(tokens, data.len())?;
    data.resize(place.start, crate::POISON);
    if tokens.accept("=") {
        let braced = tokens.accept("{");
        for value in tokens.list(Tokens::number)? {
            data.extend(&value.to_le_bytes()[..element]);
        }
        if braced {
            tokens.expect("}")?;
        }
    }
    if data.len() > place.end {
        return Err(tokens.error(format!("`{name}` has too many initializers")));
    }
    data.resize(place.end, 0);
    tokens.expect(";")?;
    Ok((name, place.start))
}

fn entry<'a>(
    tokens: &mut Tokens<'a>,
    variables: HashMap<&'a str, u64>,
) -> Result<Entry<'a>, Error> {
    let mut entry = Entry { name: tokens.take(), variables, ..Entry::default() };
    tokens.expect("(")?;
    if tokens.peek() != ")" {
        let mut end = 0;
        entry.parameters = tokens.list(|tokens| {
            tokens.expect(".param")?;
            let (name, place, _) = variable(tokens, end)?;
            entry.variables.insert(name, Window::Parameters.start() + place.start as u64);
            end = place.end;
            Ok(place)
        })?;
    }
    tokens.expect(")")?;
    loop {
        match tokens.take() {
            ".maxntid" => {
                let extents = tokens.list(Tokens::size)?.into_iter().map(|extent| extent as u32);
                entry.max_threads = Some(extents.fold(1, u32::saturating_mul));
            }
            // A hint for the register allocator, with no effect on results.
            ".minnctapersm" => _ = tokens.size()?,
            "{" => return body(tokens, entry),
            other => return Err(tokens.error(format!("unknown directive `{other}`"))),
        }
    }
}

fn body<'a>(tokens: &mut Tokens<'a>, mut entry: Entry<'a>) -> Result<Entry<'a>, Error> {
    let mut names = RegisterNames::new();
    let mut scopes = Vec::new();
    loop {
        match tokens.take() {
            "{" => {
                scopes.push(names.declarations.len());
                continue;
            }
            "}" => {
                let Some(outer) = scopes.pop() else { break };
                names.declarations.truncate(outer);
                continue;
            }
            ".reg" => names.declare(tokens)?,
            ".shared" => {
                let (name, place, _) = variable(tokens, entry.shared_bytes)?;
                if place.end > SHARED_LIMIT {
                    return Err(tokens.error("more than 48 KiB of static shared memory"));
                }
                entry.variables.insert(name, Window::Shared.start() + place.start as u64);
                entry.shared_bytes = place.end;
            }
            ".local" => {
                let (name, place, _) = variable(tokens, entry.local_bytes)?;
                entry.variables.insert(name, Window::Local.start() + place.start as u64);
                entry.local_bytes = place.end;
            }
            ".pragma" => ["\"", "nounroll", "\""].iter().try_for_each(|t| tokens.expect(t))?,
            "" => return Err(tokens.error("the kernel has no end")),
            other if other.starts_with('.') => {
                return Err(tokens.error(format!("unknown directive `{other}`")));
            }
            label if tokens.accept(":") => {
                if !tokens.accept(".branchtargets") {
                    if entry.labels.insert(label, entry.statements.len()).is_some() {
                        return Err(tokens.error(format!("`{label}` is defined twice")));
                    }
                    continue;
                }
                entry.branch_tables.insert(label, tokens.list(|tokens| Ok(tokens.take()))?);
            }
            first => entry.statements.push(statement(tokens, first, &names)?),
        }
        tokens.expect(";")?;
    }
    let end = Statement { line: tokens.line, guard: None, opcode: "ret", operands: Vec::new() };
    entry.statements.push(end);
    entry.register_count = names.count;
    Ok(entry)
}

fn statement<'a>(
    tokens: &mut Tokens<'a>,
    mut opcode: &'a str,
    names: &RegisterNames,
) -> Result<Statement<'a>, Error> {
    let line = tokens.line;
    let mut guard = None;
    if opcode == "@" {
        let wanted = !tokens.accept("!");
        guard = Some((scalar(tokens, names)?, wanted));
        opcode = tokens.take();
    }
    let operands = match tokens.peek() {
        ";" => Vec::new(),
        _ => tokens.list(|tokens| operand(tokens, names))?,
    };
    Ok(Statement { line, guard, opcode, operands })
}

fn operand<'a>(tokens: &mut Tokens<'a>, names: &RegisterNames) -> Result<Operand<'a>, Error> {
    if tokens.accept("{") {
        let items = tokens.list(|tokens| scalar(tokens, names))?;
        tokens.expect("}")?;
        Ok(Operand::Vector(items))
    } else if tokens.accept("[") {
        let base = scalar(tokens, names)?;
        let displacement = if tokens.accept("+") { tokens.number()? } else { 0 };
        tokens.expect("]")?;
        Ok(Operand::Address(Box::new(base), displacement))
    } else {
        scalar(tokens, names)
    }
}

fn scalar<'a>(tokens: &mut Tokens<'a>, names: &RegisterNames) -> Result<Operand<'a>, Error> {
    Ok(match tokens.peek().as_bytes() {
        [b'0', b'f' | b'F', ..] => Operand::Float(tokens.number()?),
        [b'-' | b'0'..=b'9', ..] => Operand::Integer(tokens.number()?),
        _ => {
            let name = tokens.take();
            names.find(name).map_or(Operand::Name(name), Operand::Register)
        }
    })
}

/// One register, or with a count the numbered ones of `%r<count>`.
struct Declaration<'a> {
    name: &'a str,
    count: Option<usize>,
    first: Register,
}

/// The registers in scope. The special ones have the first ids.
struct RegisterNames<'a> {
    declarations: Vec<Declaration<'a>>,
    count: usize,
}

impl<'a> RegisterNames<'a> {
    fn new() -> Self {
        let special =
            |(id, name)| Declaration { name, count: None, first: Register { id, bits: 32 } };
        let declarations = SPECIAL_REGISTERS.into_iter().enumerate().map(special).collect();
        Self { declarations, count: SPECIAL_REGISTERS.len() }
    }

    fn declare(&mut self, tokens: &mut Tokens<'a>) -> Result<(), Error> {
        let bits = declared_type(tokens)?.bits;
        tokens.list(|tokens| {
            let name = tokens.take();
            let mut count = None;
            if tokens.accept("<") {
                count = Some(tokens.size()?);
                tokens.expect(">")?;
            }
            let first = Register { id: self.count, bits };
            self.declarations.push(Declaration { name, count, first });
            self.count += count.unwrap_or(1);
            if self.count > 1 << 20 { Err(tokens.error("too many registers")) } else { Ok(()) }
        })?;
        Ok(())
    }

    fn find(&self, name: &str) -> Option<Register> {
        self.declarations.iter().rev().find_map(|declaration| {
            let suffix = name.strip_prefix(declaration.name)?;
            let index = match declaration.count {
                Some(count) => suffix.parse().ok().filter(|&index| index < count)?,
                None => suffix.is_empty().then_some(0)?,
            };
            Some(Register { id: declaration.first.id + index, ..declaration.first })
        })
    }
}
