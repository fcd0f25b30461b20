//! Cuts a step's products into pieces that each fit their buffers, and packs those into as few launches as it can.

use tensorweld_codegen::{Product, Step, Unit};
use tensorweld_graph::{NodeId, Result};

use super::{Launch, Lowering, MOST_CUBES, Operand};
use crate::kernels::product::{PieceSpec, ProductSpec, Products};
use crate::weights::Stored;

/// The pieces of one launch.
#[derive(Default)]
struct Parcel {
    pieces: Vec<PieceSpec>,
    operands: Vec<Operand>,
    results: Vec<NodeId>,
}

impl Lowering<'_> {
    pub(super) fn products(&mut self, step: &Step, units: &[Unit]) -> Result<Vec<Launch>> {
        let pieces = units.iter().zip(&step.writes).flat_map(|(unit, &result)| self.pieces(step, unit, result));
        let mut pieces: Vec<_> = pieces.collect();
        // Float products are narrow and slow, so their cubes start first.
        pieces.sort_by_key(|(piece, ..)| !piece.is_float());

        let mut parcels: Vec<Parcel> = Vec::new();
        for (piece, operands, result) in pieces {
            let has_room = |parcel: &Parcel| {
                let tiles: usize = parcel.pieces.iter().chain([&piece]).map(|piece| piece.tiles.len()).sum();
                // A kernel is promised that no two of its buffers overlap where it writes.
                !parcel.results.contains(&result)
                    && parcel.operands.len() + operands.len() < self.settings.target.bindings
                    && tiles <= MOST_CUBES
            };
            let index = parcels.iter().position(has_room).unwrap_or(parcels.len());
            parcels.resize_with(parcels.len().max(index + 1), Parcel::default);
            parcels[index].pieces.push(piece);
            parcels[index].operands.extend(operands);
            parcels[index].results.push(result);
        }
        let launch = |Parcel { pieces, operands, .. }| {
            let kernel = Products::new(pieces, step.rows, self.bound(step.rows));
            let (rows, cubes) = kernel.grid();
            let mut launch = self.launch(kernel, step, operands, cubes);
            launch.grid.rows_per_cube = rows as u32;
            launch
        };
        Ok(parcels.into_iter().map(launch).collect())
    }

    fn pieces(&self, step: &Step, unit: &Unit, result: NodeId) -> Vec<(PieceSpec, Vec<Operand>, NodeId)> {
        let stored = |product: &Product| -> &Stored {
            self.store.matrix(self.graph[product.weight].op.weight().expect("validation found a weight"))
        };
        let spec = |product: &Product| {
            let input = self.graph[step.reads[product.input]].ty;
            ProductSpec::new(stored(product).layout, input, self.settings.target, self.bound(step.rows))
        };
        let tiles = stored(&unit.products[0]).tiles;
        let length = unit.products.iter().map(|product| stored(product).part_tiles).fold(tiles, usize::min);
        let piece = |first: usize| {
            let mut operands = Vec::new();
            for product in &unit.products {
                operands.push(Operand::Value(step.reads[product.input]));
                operands.extend(stored(product).tail(first).map(Operand::Stored));
            }
            operands.extend(unit.operands.iter().map(|&read| step.reads[read]).chain([result]).map(Operand::Value));
            let (products, epilogue) = (unit.products.iter().map(spec).collect(), unit.epilogue.clone());
            (PieceSpec { products, epilogue, tiles: first..tiles.min(first + length) }, operands, result)
        };
        (0..tiles).step_by(length).map(piece).collect()
    }
}
