//! Reads one kernel, as NVRTC writes it.

use std::collections::HashMap;

use super::arithmetic::{Compute, Type, computation};

/// The first registers of every program. The block's place fills all but the first.
pub const SPECIAL: [&str; 6] =
    ["%tid.x", "%ctaid.x", "%ctaid.y", "%ntid.x", "%nctaid.x", "%nctaid.y"];

#[derive(Clone, Copy)]
pub enum Space {
    Parameters,
    Shared,
    Global,
}

pub enum Operation {
    Compute(Compute),
    /// The address is the last register of a load, and the first of a store.
    Access {
        space: Space,
        element: Type,
        offset: u64,
        writes: bool,
    },
    /// `mov.b32 {low, high}, whole`
    Split {
        bits: u32,
    },
    Branch(String),
    Barrier,
    /// `bar.red.or`
    VotingBarrier,
    /// `shfl.sync.bfly`
    Butterfly,
    Ballot,
    Assert,
    End,
}

pub struct Instruction {
    pub operation: Operation,
    /// A predicate, and the value for which the instruction is carried out.
    pub guard: Option<(usize, bool)>,
    pub registers: Vec<usize>,
    /// Of a branch.
    pub target: usize,
}

#[derive(Default)]
pub struct Program {
    pub instructions: Vec<Instruction>,
    /// By name. A constant is a register too.
    pub registers: HashMap<String, usize>,
    pub constants: Vec<(usize, u64)>,
    pub shared_bytes: usize,
}

impl Program {
    /// An error is the statement that is not understood.
    pub fn parse(module: &str, kernel: &str) -> Result<Self, String> {
        let entry = module.split(".entry ").find(|it| it.starts_with(&format!("{kernel}(")));
        let body = entry.and_then(|it| it.split_once("\n{\n")?.1.rsplit_once(';')).ok_or(kernel)?.0;
        let (mut program, mut labels) = (Self::default(), HashMap::new());
        SPECIAL.iter().for_each(|name| _ = program.register(name));
        for mut statement in body.split(';') {
            loop {
                statement = statement.trim_start_matches(['{', '}', ' ', '\n']);
                let Some((label, rest)) = statement.split_once(":\n") else { break };
                labels.insert(label, program.instructions.len());
                statement = rest;
            }
            program.add(statement).ok_or(statement)?;
        }
        for instruction in &mut program.instructions {
            if let Operation::Branch(label) = &instruction.operation {
                instruction.target = *labels.get(&**label).ok_or(&**label)?;
            }
        }
        Ok(program)
    }

    fn add(&mut self, statement: &str) -> Option<()> {
        let words = statement.split([' ', '\n', ',', '{', '}', '[', ']', '|']);
        let mut words = words.filter(|it| !it.is_empty()).peekable();
        let guard = words.next_if(|it| it.starts_with('@')).map(|it| &it[1..]);
        let (opcode, mut operands) = (words.next()?, Vec::from_iter(words));
        let parts = Vec::from_iter(opcode.split('.'));
        let operation = match parts[..] {
            ["", "shared"] => {
                let [.., name, len] = operands[..] else { return None };
                let (register, start) = (self.register(name)?, self.shared_bytes);
                self.constants.retain(|it| it.0 != register);
                self.constants.push((register, start as u64));
                self.shared_bytes += len.parse::<usize>().ok()?.next_multiple_of(16);
                return Some(());
            }
            // The only call is that of a failed assert, so its arguments do not matter.
            ["", "reg" | "param" | "pragma"] | ["st", "param", _] => return Some(()),
            ["call", ..] if std::mem::take(&mut operands)[0] == "__assertfail" => Operation::Assert,
            [direction @ ("ld" | "st"), space, .., element] => {
                let at = if direction == "st" { 0 } else { operands.len() - 1 };
                let (base, offset) = operands[at].split_once('+').unwrap_or((operands[at], "0"));
                operands[at] = base;
                let space = match space {
                    "param" => Space::Parameters,
                    "shared" => Space::Shared,
                    _ => (space == "global").then_some(Space::Global)?,
                };
                let (element, offset) = (Type::named(element)?, number(offset)?);
                Operation::Access { space, element, offset, writes: direction == "st" }
            }
            ["mov", whole] if statement.contains("},") => {
                Operation::Split { bits: Type::named(whole)?.bits / (operands.len() as u32 - 1) }
            }
            ["bra", ..] => Operation::Branch(operands.pop()?.into()),
            ["bar", "sync"] => Operation::Barrier,
            ["bar", "red", "or", "pred"] => Operation::VotingBarrier,
            ["shfl", "sync", "bfly", "b32"] => Operation::Butterfly,
            ["vote", "sync", "ballot", "b32"] => Operation::Ballot,
            ["ret"] => Operation::End,
            _ => Operation::Compute(computation(&parts, &operands[1..])?),
        };
        let guard = match guard {
            Some(it) => Some((self.register(it.trim_start_matches('!'))?, !it.starts_with('!'))),
            None => None,
        };
        let registers = operands.iter().map(|it| self.register(it)).collect::<Option<_>>()?;
        self.instructions.push(Instruction { operation, guard, registers, target: 0 });
        Some(())
    }

    fn register(&mut self, name: &str) -> Option<usize> {
        let next = self.registers.len();
        let register = *self.registers.entry(name.into()).or_insert(next);
        if register == next && !name.starts_with('%') {
            // Any other name is the argument, which starts its space, or an assert's text.
            let is_number = name.starts_with(|it: char| it == '-' || it.is_ascii_digit());
            self.constants.push((register, if is_number { number(name)? } else { 0 }));
        }
        Some(register).filter(|_| SPECIAL.contains(&name) || !name.contains('.'))
    }
}

/// A float is written as its bits.
fn number(text: &str) -> Option<u64> {
    match text.split_at_checked(2) {
        Some(("0f" | "0d" | "0x", digits)) => {
            u64::from_str_radix(digits.trim_end_matches('U'), 16).ok()
        }
        _ => text.parse::<i128>().ok().map(|it| it as u64),
    }
}
