//! The instructions that make one register from up to three others, as the PTX ISA defines them.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use half::f16;

use super::Lanes;

pub type Compute = Box<dyn Fn([&Lanes; 3]) -> Lanes + Send + Sync>;

#[derive(Clone, Copy)]
pub struct Type {
    pub bits: u32,
    mask: u64,
    /// 0 if it is unsigned.
    sign: u64,
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        let bits = if name == "pred" { 1 } else { name.get(1..)?.parse().ok()? };
        let sign = u64::from(name.starts_with('s')) << (bits - 1);
        Some(Self { bits, mask: u64::MAX >> (64 - bits), sign })
    }

    /// To 64 bits.
    pub fn extend(self, value: u64) -> u64 {
        ((value & self.mask) ^ self.sign).wrapping_sub(self.sign)
    }

    fn number(self, value: u64) -> i128 {
        i128::from((value & self.mask) ^ self.sign) - i128::from(self.sign)
    }

    fn compare(self, a: u64, b: u64) -> Ordering {
        ((a & self.mask) ^ self.sign).cmp(&((b & self.mask) ^ self.sign))
    }
}

fn each(of: impl Fn(u64, u64, u64) -> u64 + Send + Sync + 'static) -> Compute {
    #[target_feature(enable = "avx2,fma")]
    fn apply(of: &impl Fn(u64, u64, u64) -> u64, [a, b, c]: [&Lanes; 3]) -> Lanes {
        let mut results = [0; 32];
        (0..32).for_each(|lane| results[lane] = of(a[lane], b[lane], c[lane]));
        results
    }
    assert!(is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"));
    // SAFETY: this CPU has those instructions.
    Box::new(move |sources| unsafe { apply(&of, sources) })
}

fn float(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

fn floats(of: impl Fn(f32, f32, f32) -> f32 + Send + Sync + 'static) -> Compute {
    each(move |a, b, c| of(float(a), float(b), float(c)).to_bits().into())
}

fn flushed(value: f32) -> f32 {
    if value.is_subnormal() { 0f32.copysign(value) } else { value }
}

/// `parts` are those of the opcode.
pub fn computation(parts: &[&str], sources: &[&str]) -> Option<Compute> {
    Some(match *parts {
        ["mov", whole] if sources.len() == 2 => {
            let half = Type::named(whole)?.bits / 2;
            each(move |low, high, _| low & ((1 << half) - 1) | high << half)
        }
        ["mov" | "cvta", ..] => each(|a, _, _| a),
        ["bfi", _] => {
            let ones = (1u64 << sources.get(3)?.parse::<u32>().ok()?) - 1;
            each(move |field, base, at| base & !(ones << (at & 63)) | (field & ones) << (at & 63))
        }
        ["selp", _] => each(|a, b, chooses| if chooses & 1 == 1 { a } else { b }),
        ["setp", relation, compared] => comparison(relation, compared)?,
        ["cvt", ref rest @ ..] => conversion(rest)?,
        [ref operation @ .., "f32"] => of_floats(operation)?,
        [ref operation @ .., name] if !name.starts_with('f') => {
            of_integers(operation, Type::named(name)?)?
        }
        _ => return None,
    })
}

fn of_floats(operation: &[&str]) -> Option<Compute> {
    Some(match operation {
        ["add"] => floats(|a, b, _| a + b),
        ["sub"] => floats(|a, b, _| a - b),
        ["mul"] => floats(|a, b, _| a * b),
        ["div", "rn"] => floats(|a, b, _| a / b),
        ["fma", "rn"] => floats(f32::mul_add),
        ["fma", "rm"] => floats(|a, b, c| {
            let exact = f64::from(a).mul_add(b.into(), c.into());
            let nearest = exact as f32;
            if f64::from(nearest) > exact { nearest.next_down() } else { nearest }
        }),
        ["max"] => floats(|a, b, _| a.max(b)),
        ["abs"] => floats(|a, _, _| a.abs()),
        ["neg"] => floats(|a, _, _| -a),
        ["ex2", "approx", "ftz"] => floats(|a, _, _| flushed(a.exp2())),
        ["rcp", "approx", "ftz"] => floats(|a, _, _| flushed(flushed(a).recip())),
        _ => return None,
    })
}

fn of_integers(operation: &[&str], of: Type) -> Option<Compute> {
    let product = move |a, b| of.extend(a).wrapping_mul(of.extend(b));
    Some(match operation {
        ["add"] => each(|a, b, _| a.wrapping_add(b)),
        ["sub"] => each(|a, b, _| a.wrapping_sub(b)),
        ["neg"] => each(|a, _, _| a.wrapping_neg()),
        ["mul", "lo" | "wide"] => each(move |a, b, _| product(a, b)),
        ["mad", "lo" | "wide"] => each(move |a, b, c| product(a, b).wrapping_add(c)),
        // A lane that is left out may hold a zero.
        ["div"] => each(move |a, b, _| of.number(a).checked_div(of.number(b)).unwrap_or(-1) as u64),
        ["rem"] => each(move |a, b, _| of.number(a).checked_rem(of.number(b)).unwrap_or(-1) as u64),
        ["min"] => each(move |a, b, _| if of.compare(a, b).is_le() { a } else { b }),
        ["max"] => each(move |a, b, _| if of.compare(a, b).is_ge() { a } else { b }),
        ["and"] => each(|a, b, _| a & b),
        ["or"] => each(|a, b, _| a | b),
        ["xor"] => each(|a, b, _| a ^ b),
        ["not"] => each(|a, _, _| !a),
        ["popc"] => each(move |a, _, _| of.extend(a).count_ones().into()),
        ["shl"] => each(|a, by, _| a.unbounded_shl(by as u32)),
        ["shr"] if of.sign == 0 => each(move |a, by, _| of.extend(a).unbounded_shr(by as u32)),
        ["shr"] => each(move |a, by, _| (of.extend(a) as i64).unbounded_shr(by as u32) as u64),
        ["shf", "l", "wrap"] => each(move |a, b, by| (b << 32 | of.extend(a)) << (by & 31) >> 32),
        ["prmt"] => each(move |a, b, choices| {
            let byte = |at: u64| {
                let (bytes, choice) = (b << 32 | of.extend(a), choices >> (4 * at));
                let chosen = bytes >> (8 * (choice & 7)) & 255;
                (if choice & 8 == 0 { chosen } else { (chosen >> 7) * 255 }) << (8 * at)
            };
            byte(0) | byte(1) | byte(2) | byte(3)
        }),
        _ => return None,
    })
}

fn comparison(relation: &str, compared: &str) -> Option<Compute> {
    let holds_for: &[Option<Ordering>] = match relation.trim_end_matches('u') {
        "eq" => &[Some(Equal)],
        "ne" => &[Some(Less), Some(Greater)],
        "lt" => &[Some(Less)],
        "le" => &[Some(Less), Some(Equal)],
        "gt" => &[Some(Greater)],
        "ge" => &[Some(Greater), Some(Equal)],
        "nan" => &[None],
        _ => return None,
    };
    let bit = |order: Option<Ordering>| order.map_or(3, |it| it as i32 + 1);
    let unordered = u64::from(relation.ends_with('u')) << bit(None);
    let table = holds_for.iter().fold(unordered, |table, &it| table | 1 << bit(it));
    let of = Type::named(compared)?;
    match compared {
        "f32" => Some(each(move |a, b, _| table >> bit(float(a).partial_cmp(&float(b))))),
        "f16" | "f64" => None,
        _ => Some(each(move |a, b, _| table >> bit(Some(of.compare(a, b))))),
    }
}

fn conversion(parts: &[&str]) -> Option<Compute> {
    let of_float = |value: f32| u64::from(value.to_bits());
    let from = Type::named(parts.last()?)?;
    Some(match parts {
        ["f32", "f16"] => each(move |a, _, _| of_float(f16::from_bits(a as u16).to_f32())),
        ["rn", "f16", "f32"] => each(|a, _, _| f16::from_f32(float(a)).to_bits().into()),
        ["rn", "f32", "f64"] => each(move |a, _, _| of_float(f64::from_bits(a) as f32)),
        ["rn", "f32", _] => each(move |a, _, _| of_float(from.number(a) as f32)),
        ["sat", "f32", "f32"] => floats(|a, _, _| if a > 0.0 { a.min(1.0) } else { 0.0 }),
        [to, _] if !parts.iter().any(|it| it.starts_with('f')) => {
            let to = Type::named(to)?;
            each(move |a, _, _| to.extend(from.extend(a)))
        }
        _ => return None,
    })
}
