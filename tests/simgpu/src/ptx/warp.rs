//! Thirty-two threads that take each instruction together, unless their branches part them.

use std::array;

use super::arithmetic::Type;
use super::global::Global;
use super::program::{Instruction, Operation, Program, Space};
use super::{Fault, Lanes};

/// A bit for each lane.
type Mask = u32;

pub struct Spaces {
    pub parameters: Vec<u8>,
    pub shared: Vec<u8>,
    pub global: Global,
}

#[derive(PartialEq)]
pub enum Stop {
    Barrier { vote: bool },
    End,
}

pub struct Warp {
    /// Flat, so that its zeros cost nothing until they are used.
    registers: Vec<u64>,
    /// The next instruction of each set of lanes.
    paths: Vec<(usize, Mask)>,
    /// The register that gets the block's vote.
    awaits_vote: Option<usize>,
}

impl Warp {
    pub fn new(program: &Program, number: u64) -> Self {
        let mut registers = vec![0; 32 * program.registers.len()];
        registers.iter_mut().zip(32 * number..).take(32).for_each(|(it, thread)| *it = thread);
        let mut warp = Self { registers, paths: Vec::new(), awaits_vote: None };
        program.constants.iter().for_each(|&(at, value)| warp.set(at, Mask::MAX, [value; 32]));
        warp
    }

    pub fn start(&mut self, place: [u64; 5]) {
        (1..).zip(place).for_each(|(at, value)| self.set(at, Mask::MAX, [value; 32]));
        self.paths = vec![(0, Mask::MAX)];
    }

    pub fn resume(
        &mut self,
        program: &Program,
        spaces: &mut Spaces,
        vote: bool,
    ) -> Result<Stop, Fault> {
        if let Some(register) = self.awaits_vote.take() {
            self.set(register, Mask::MAX, [vote.into(); 32]);
        }
        while let Some((at, lanes)) = self.next_path(program)? {
            let Instruction { operation, guard, registers, target } = &program.instructions[at];
            let active = guard.map_or(lanes, |(predicate, wanted)| {
                lanes & if wanted { self.ballot(predicate) } else { !self.ballot(predicate) }
            });
            let leave = matches!(operation, Operation::Branch(_) | Operation::End);
            self.go_to(at + 1, if leave { lanes & !active } else { lanes });
            let source = |index: usize| self.get(*registers.get(index).unwrap_or(&0));
            match operation {
                _ if active == 0 => {}
                Operation::Compute(compute) => {
                    let results = compute([source(1), source(2), source(3)]);
                    self.set(registers[0], active, results);
                }
                &Operation::Access { space, element, offset, writes } => {
                    self.access(spaces, (space, element, offset, writes), registers, active)?;
                }
                Operation::Split { bits } => {
                    let (whole, parts) = (*source(registers.len() - 1), registers.len() - 1);
                    for (shift, &part) in (0..).step_by(*bits as usize).zip(&registers[..parts]) {
                        self.set(part, active, whole.map(|it| it >> shift));
                    }
                }
                Operation::Butterfly => {
                    // After the result comes a predicate, which nothing reads.
                    let (values, flipped) = (source(2), source(3));
                    let swapped =
                        array::from_fn(|lane| values[lane ^ (flipped[lane] as usize % 32)]);
                    self.set(registers[0], active, swapped);
                }
                Operation::Ballot => {
                    self.set(registers[0], active, [self.ballot(registers[1]).into(); 32]);
                }
                Operation::Branch(_) => self.go_to(*target, active),
                Operation::Barrier => return Ok(Stop::Barrier { vote: false }),
                Operation::VotingBarrier => {
                    self.awaits_vote = Some(registers[0]);
                    return Ok(Stop::Barrier { vote: self.ballot(registers[2]) != 0 });
                }
                Operation::Assert => return Err(Fault::Assert),
                Operation::End => {}
            }
        }
        Ok(Stop::End)
    }

    /// The one that is furthest behind, unless it must wait there for the others.
    fn next_path(&mut self, program: &Program) -> Result<Option<(usize, Mask)>, Fault> {
        use Operation::{Ballot, Barrier, Butterfly, VotingBarrier};
        if let [] | [(_, Mask::MAX)] = self.paths[..] {
            return Ok(self.paths.pop());
        }
        let waits = |at: usize| {
            matches!(
                program.instructions[at].operation,
                Ballot | Barrier | Butterfly | VotingBarrier
            )
        };
        let ready = self.paths.iter().enumerate().filter(|(_, path)| !waits(path.0));
        let behind = ready.min_by_key(|(_, path)| path.0).map(|(index, _)| index);
        let index =
            behind.ok_or_else(|| Fault::Misuse("some lanes never join the others".into()))?;
        Ok(Some(self.paths.swap_remove(index)))
    }

    fn go_to(&mut self, at: usize, lanes: Mask) {
        match self.paths.iter_mut().find(|path| path.0 == at) {
            Some(path) => path.1 |= lanes,
            None => self.paths.extend((lanes != 0).then_some((at, lanes))),
        }
    }

    fn access(
        &mut self,
        spaces: &mut Spaces,
        (space, element, offset, writes): (Space, Type, u64, bool),
        registers: &[usize],
        lanes: Mask,
    ) -> Result<(), Fault> {
        let (&base, values) =
            if writes { registers.split_first() } else { registers.split_last() }.unwrap();
        let size = element.bits as usize / 8;
        let len = size * values.len();
        for lane in (0..32).filter(|lane| lanes >> lane & 1 == 1) {
            let address = self.get(base)[lane].wrapping_add(offset) as usize;
            let near = address as u32 as usize;
            let bytes = match space {
                Space::Parameters => spaces.parameters.get_mut(near..near + len),
                Space::Shared => spaces.shared.get_mut(near..near + len),
                Space::Global => spaces.global.bytes(address, len, writes),
            };
            let Some(bytes) = bytes.filter(|_| address & (len - 1) == 0) else {
                let problem =
                    format!("{len} bytes at {address:#x} are misaligned or out of bounds");
                return Err(Fault::Misuse(problem));
            };
            for (register, bytes) in values.iter().zip(bytes.chunks_exact_mut(size)) {
                let value = &mut self.registers[32 * register + lane];
                match (writes, &*bytes) {
                    (true, _) => bytes.copy_from_slice(&value.to_le_bytes()[..size]),
                    (_, &[a, b, c, d]) => {
                        *value = element.extend(u32::from_le_bytes([a, b, c, d]).into())
                    }
                    _ => {
                        *value = element
                            .extend(bytes.iter().rfold(0, |all, &it| all << 8 | u64::from(it)))
                    }
                }
            }
        }
        Ok(())
    }

    fn get(&self, register: usize) -> &Lanes {
        &self.registers.as_chunks().0[register]
    }

    fn set(&mut self, register: usize, lanes: Mask, values: Lanes) {
        let own: &mut Lanes = &mut self.registers.as_chunks_mut().0[register];
        if lanes == Mask::MAX {
            return *own = values;
        }
        (0..32).filter(|lane| lanes >> lane & 1 == 1).for_each(|lane| own[lane] = values[lane]);
    }

    fn ballot(&self, predicate: usize) -> Mask {
        self.get(predicate).iter().rfold(0, |all, it| all << 1 | (it & 1) as Mask)
    }
}
