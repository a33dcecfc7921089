//! Instructions that move bits without changing them.

use super::{Decoded, Decoder, parse_type, unknown, vector, width};
use crate::access::{Access, Space};
use crate::memory::Window;
use crate::program::Operation;
use crate::registers::{Compute, binary, quaternary, ternary, unary};
use crate::syntax::{Kind, Operand, Type};

fn parse_space(name: &str) -> Option<Space> {
    Some(match name {
        "global" => Space::Global,
        "param" => Space::Window(Window::Parameters),
        "shared" => Space::Window(Window::Shared),
        "local" => Space::Window(Window::Local),
        "const" => Space::Window(Window::Constants),
        _ => return None,
    })
}

impl Decoder<'_> {
    pub(super) fn access(&mut self, stores: bool, modifiers: &[&str]) -> Decoded<Operation> {
        let named = modifiers.first().and_then(|name| parse_space(name));
        let mut rest = &modifiers[usize::from(named.is_some())..];
        let space = named.unwrap_or(Space::Generic);
        if !stores && space == Space::Global {
            rest = rest.strip_prefix(&["nc"]).unwrap_or(rest);
        }
        let (count, ty) = match *rest {
            [name] => (1, parse_type(name)?),
            ["v2", name] => (2, parse_type(name)?),
            ["v4", name] => (4, parse_type(name)?),
            _ => return unknown(),
        };
        let element_bytes = ty.bits as usize / 8;
        if !(1..=16).contains(&(element_bytes * count)) {
            return unknown();
        }
        let [first, second] = self.operands()?;
        let (address, data) = if stores { (first, second) } else { (second, first) };
        let Operand::Address(base, displacement) = address else {
            return Err("expected an address".to_owned());
        };
        let base_bits = if let Operand::Register(_) = **base { width(base, 32) } else { 64 };
        let slot = if stores { Self::source } else { Self::destination };
        let mut elements = Vec::new();
        for operand in vector(data, count)? {
            let bits = width(operand, ty.bits);
            elements.push((slot(self, operand, bits)?, bits == 64));
        }
        Ok(Operation::Access(Box::new(Access {
            space,
            stores,
            base: (self.source(base, base_bits)?, base_bits == 64),
            displacement: displacement.wrapping_add(space.to_generic()),
            element_bytes,
            signed: ty.kind == Kind::Signed,
            elements,
        })))
    }

    pub(super) fn convert_address(&mut self, modifiers: &[&str]) -> Decoded<Compute> {
        let (name, to_generic) = match *modifiers {
            [name, "u64"] => (name, true),
            ["to", name, "u64"] => (name, false),
            _ => return unknown(),
        };
        if name == "param" {
            self.require(70, (7, 7))?;
        }
        let shift = parse_space(name).map_or_else(unknown, Ok)?.to_generic();
        let shift = if to_generic { shift } else { shift.wrapping_neg() };
        Ok(unary(self.slots(&[64, 64])?, move |address: u64| address.wrapping_add(shift)))
    }

    pub(super) fn select(&mut self, Type { bits, .. }: Type) -> Decoded<Compute> {
        let slots = self.slots(&[bits, bits, bits, 1])?;
        Ok(match bits {
            16 | 32 => ternary(slots, |a: u32, b: u32, first: bool| if first { a } else { b }),
            64 => ternary(slots, |a: u64, b: u64, first: bool| if first { a } else { b }),
            _ => return unknown(),
        })
    }

    pub(super) fn mov(&mut self, Type { kind, bits }: Type) -> Decoded<Compute> {
        match self.operands()? {
            [Operand::Vector(parts), whole] if kind == Kind::Bits => {
                self.unpack(parts, whole, bits)
            }
            [whole, Operand::Vector(parts)] if kind == Kind::Bits => self.pack(whole, parts, bits),
            _ if kind == Kind::Float => Ok(unary(self.float_slots(32, 1)?, |value: u32| value)),
            _ if bits == 64 => Ok(unary(self.slots(&[64, 64])?, |value: u64| value)),
            _ => Ok(unary(self.slots(&[bits, bits])?, |value: u32| value)),
        }
    }

    fn pack(&mut self, whole: &Operand, parts: &[Operand], bits: u32) -> Decoded<Compute> {
        let mut slots = [self.destination(whole, bits)?; 5];
        for (slot, part) in slots[1..].iter_mut().zip(parts) {
            *slot = self.source(part, bits / parts.len() as u32)?;
        }
        Ok(match (bits, parts.len()) {
            (32, 2) => binary(slots, |low: u16, high: u32| u32::from(low) | high << 16),
            (64, 2) => binary(slots, |low: u32, high: u32| u64::from(low) | u64::from(high) << 32),
            (64, 4) => quaternary(slots, |a: u16, b: u16, c: u16, d: u16| {
                u64::from(a) | u64::from(b) << 16 | u64::from(c) << 32 | u64::from(d) << 48
            }),
            _ => return unknown(),
        })
    }

    fn unpack(&mut self, parts: &[Operand], whole: &Operand, bits: u32) -> Decoded<Compute> {
        if !matches!((bits, parts.len()), (32, 2) | (64, 2 | 4)) {
            return unknown();
        }
        let whole = self.source(whole, bits)?;
        let part_bits = bits / parts.len() as u32;
        let mut moves = Vec::new();
        for (start, part) in (0..bits).step_by(part_bits as usize).zip(parts) {
            if !matches!(part, Operand::Name("_")) {
                let mut slots = [if start < 32 { whole } else { whole.high() }; 5];
                slots[0] = self.destination(part, part_bits)?;
                moves.push(unary(slots, move |word: u32| word >> (start % 32)));
            }
        }
        Ok(Box::new(move |registers| moves.iter().for_each(|step| step(registers))))
    }
}
