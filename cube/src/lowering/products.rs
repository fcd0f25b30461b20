//! Cuts a step's products into pieces that each fit their buffers, and packs those into as few launches as it can.

use std::ops::Range;

use tensorweld_codegen::{Bounds, Matrices, Product, Step, Unit};
use tensorweld_graph::NodeId;

use super::{Launch, Lowering, MOST_CUBES, Operand};
use crate::kernels::product::block::Selection;
use crate::kernels::product::{PieceSpec, ProductSpec, Products, Stack};
use crate::kernels::routing::ByExpert;
use crate::weights::Stored;

/// Pieces that are launched together.
struct Parcel {
    pieces: Vec<PieceSpec>,
    /// Of a stack.
    matrices: Range<usize>,
    operands: Vec<Operand>,
    results: Vec<NodeId>,
}

impl Lowering<'_> {
    pub(super) fn products(&mut self, step: &Step, units: &[Unit]) -> Vec<Launch> {
        let (bound, matrices) = (self.bound(step.rows), self.stored(&units[0].products[0]).matrices);
        let ([_, slots, _], mut launches) = (self.graph[step.writes[0]].ty.shape.padded(), Vec::new());
        let (selection, list) = match units[0].matrices {
            Matrices::One | Matrices::PerHead => (Selection::InOrder, None),
            Matrices::Routed { chosen } if bound <= Bounds::FEW => {
                (Selection::Named, Some(Operand::Value(step.reads[chosen])))
            }
            Matrices::Routed { chosen } => {
                let kernel = ByExpert { experts: matrices, slots, axis: step.rows };
                self.scratch.bytes = self.scratch.bytes.max(kernel.scratch_bytes(bound));
                launches.push(self.launch(
                    kernel,
                    step,
                    vec![Operand::Value(step.reads[chosen]), Operand::Scratch],
                    matrices,
                ));
                launches[0].grid.rows_per_cube = bound as u32;
                (Selection::Listed, Some(Operand::Scratch))
            }
        };
        for Parcel { pieces, matrices: part, operands, .. } in self.parcels(step, units) {
            let kernel = Products::new(pieces, Stack { selection, slots, matrices, part }, step.rows, bound);
            let (rows, [across, deep]) = kernel.grid();
            let mut launch = self.launch(kernel, step, list.iter().cloned().chain(operands).collect(), across);
            (launch.grid.rows_per_cube, launch.grid.fixed[1]) = (rows as u32, deep as u32);
            launches.push(launch);
        }
        launches
    }

    fn stored(&self, product: &Product) -> &Stored {
        self.store.matrix(self.graph[product.weight].op.weight().expect("validation found a weight"))
    }

    fn parcels(&self, step: &Step, units: &[Unit]) -> Vec<Parcel> {
        let singles = units.iter().zip(&step.writes).flat_map(|(unit, &result)| self.pieces(step, unit, result));
        let mut singles: Vec<Parcel> = singles.collect();
        // Float products are narrow and slow, so their cubes start first.
        singles.sort_by_key(|single| !single.pieces[0].is_float());

        let room = self.settings.target.bindings - usize::from(matches!(units[0].matrices, Matrices::Routed { .. }));
        // With several rows, floats and integers want cubes of different shapes.
        let (mut parcels, has_one_row) = (Vec::<Parcel>::new(), self.bound(step.rows) == 1);
        for single in singles {
            let has_room = |parcel: &&mut Parcel| {
                let tiles: usize = parcel.pieces.iter().chain(&single.pieces).map(|piece| piece.tiles.len()).sum();
                // A kernel is promised that no two of its buffers overlap where it writes.
                !parcel.results.contains(&single.results[0])
                    && parcel.matrices == single.matrices
                    && (has_one_row || parcel.pieces[0].is_float() == single.pieces[0].is_float())
                    && parcel.operands.len() + single.operands.len() < room
                    && tiles <= MOST_CUBES
            };
            match parcels.iter_mut().find(has_room) {
                Some(parcel) => {
                    parcel.pieces.extend(single.pieces);
                    parcel.operands.extend(single.operands);
                    parcel.results.extend(single.results);
                }
                None => parcels.push(single),
            }
        }
        parcels
    }

    /// A parcel for each piece of a unit: some tiles of one matrix, or some whole matrices of a stack.
    fn pieces(&self, step: &Step, unit: &Unit, result: NodeId) -> Vec<Parcel> {
        let (&Stored { matrices, tiles, .. }, [_, slots, _]) =
            (self.stored(&unit.products[0]), self.graph[result].ty.shape.padded());
        let spec = |product: &Product| {
            let (input, layout) = (self.graph[step.reads[product.input]].ty, self.stored(product).layout);
            ProductSpec::new(layout, input, slots, self.settings.target, self.bound(step.rows))
        };
        let length = unit.products.iter().map(|product| self.stored(product).part_tiles).fold(usize::MAX, usize::min);
        let has_one_input = unit.products.iter().all(|product| product.input == unit.products[0].input);
        let piece = |first: usize| {
            let mut operands = Vec::new();
            for product in &unit.products {
                operands.push(Operand::Value(step.reads[product.input]));
                operands.extend(self.stored(product).places(first).map(Operand::Stored));
            }
            operands.extend(unit.operands.iter().map(|&read| step.reads[read]).chain([result]).map(Operand::Value));
            let (products, epilogue) = (unit.products.iter().map(spec).collect(), unit.epilogue.clone());
            let piece = PieceSpec {
                products,
                has_one_input,
                epilogue,
                tiles: first % tiles..tiles.min(first % tiles + length),
            };
            let matrices = first / tiles..matrices.min((first + length).div_ceil(tiles));
            Parcel { pieces: vec![piece], matrices, operands, results: vec![result] }
        };
        (0..matrices * tiles).step_by(length).map(piece).collect()
    }
}
