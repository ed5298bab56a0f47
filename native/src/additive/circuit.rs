//! Straight-line programs of group operations, as `hemm_torch/backends/additive/circuit.py` writes them.

use group::Group;

use crate::interruption::checkpoint;

pub const ADD: u32 = 0;
pub const SUBTRACT: u32 = 1;
pub const MULTIPLY: u32 = 2;

/// The register that holds the identity. The inputs follow it.
const ZERO: usize = 0;

pub struct Circuit<'a> {
    pub inputs: usize,
    pub registers: usize,
    /// An operation, its target and two operands. The second operand of a product is a position in `ladders`.
    pub code: &'a [[u32; 4]],
    /// A scalar, and the steps that its ladder takes.
    pub ladders: &'a [[u64; 2]],
    pub outputs: &'a [u32],
}

impl Circuit<'_> {
    pub fn is_valid(&self) -> bool {
        let is_register = |number: u32| (number as usize) < self.registers;
        let is_instruction = |&[operation, target, left, right]: &[u32; 4]| {
            let right_fits = match operation {
                ADD | SUBTRACT => is_register(right),
                MULTIPLY => (right as usize) < self.ladders.len(),
                _ => false,
            };
            right_fits && is_register(left) && is_register(target) && target as usize > self.inputs
        };
        (1..self.registers).contains(&self.inputs)
            && self.code.iter().all(is_instruction)
            && self.ladders.iter().all(|&[scalar, steps]| steps < 64 && scalar >> steps == 0)
            && self.outputs.iter().copied().all(is_register)
    }

    pub fn run<G: Group>(&self, inputs: impl Iterator<Item = G>) -> Vec<G> {
        let mut registers = vec![G::identity(); self.registers];
        registers[ZERO + 1..].iter_mut().zip(inputs).for_each(|(register, input)| *register = input);
        for instruction in self.code {
            checkpoint();
            let [target, left, right] = [1, 2, 3].map(|field| instruction[field] as usize);
            registers[target] = match instruction[0] {
                ADD if left == ZERO => registers[right],
                ADD => registers[left] + registers[right],
                SUBTRACT => registers[left] - registers[right],
                _ => ladder(registers[left], self.ladders[right]),
            };
        }
        self.outputs.iter().map(|&output| registers[output as usize]).collect()
    }
}

/// Montgomery's: an addition and a doubling for each step.
fn ladder<G: Group>(point: G, [scalar, steps]: [u64; 2]) -> G {
    let mut rungs = [G::identity(), point];
    for step in (0..steps).rev() {
        let bit = (scalar >> step & 1) as usize;
        rungs[1 - bit] = rungs[0] + rungs[1];
        rungs[bit] = rungs[bit].double();
    }
    rungs[0]
}
