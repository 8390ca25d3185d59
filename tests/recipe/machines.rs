//! Recipes for machines, on a model of real size.

use lim_imatrix::model::{CacheShape, RuntimeShape};
use lim_imatrix::quant::GgmlType;
use lim_imatrix::recipe::{GPU, Machine, Palette, Planner, Quantizer, RAM, TypePolicy};
use lim_imatrix::stats::Ranking;

use crate::fixtures::*;

const GIB: u64 = 1 << 30;

#[test]
fn both_sides_are_filled_and_more_memory_is_never_worse() {
    // About 30 billion weights.
    let mut report = Shape {
        layers: 48,
        hidden: 768,
        experts: 128,
        tied: false,
        ..DENSE
    }
    .report();
    report.model.runtime = Some(RuntimeShape {
        caches: vec![CacheShape {
            heads: 48 * 8,
            head_len: 128,
            window: None,
            pool_len: 1,
        }],
        experts_per_token: 8,
        ..RuntimeShape::default()
    });
    let policy = TypePolicy::new(Palette::standard(Quantizer::Llama));
    let planner = Planner::new(&report, Ranking::Sensitivity, &policy).unwrap();
    let fit = |vram: Option<u64>, ram: Option<u64>| {
        let [vram, ram] = [vram, ram].map(|gibs| gibs.map(|gibs| gibs * GIB));
        planner.fit(Machine {
            vram,
            ram,
            context: None,
            cache_type: GgmlType::F16,
        })
    };

    let mut divergence = f64::INFINITY;
    for (vram, ram) in [(12, None), (12, Some(4)), (12, Some(12)), (16, Some(12))] {
        let recipe = fit(Some(vram), ram).unwrap();
        let placement = recipe.placement.as_ref().unwrap();
        assert_eq!(placement.cache, [3 * GIB / 2, 0]);
        assert_eq!(placement.cpu_layers > 0, ram.is_some());
        for (side, gibs) in [(GPU, Some(vram)), (RAM, ram)] {
            let share = gibs.map(|gibs| placement.total()[side] as f64 / (gibs * GIB) as f64);
            assert!(
                share.is_none_or(|share| (0.98..=1.0).contains(&share)),
                "{vram} {ram:?}: {share:?}"
            );
        }
        // One budget for all tensors is the most that two can give.
        let unsplit = planner.plan(recipe.file_bytes).unwrap().divergence.unwrap();
        let own = recipe.divergence.unwrap();
        assert!(
            own < divergence && own < 1.1 * unsplit,
            "{own}, {divergence}, {unsplit}"
        );
        divergence = own;
    }

    let roomy = fit(Some(12), Some(64)).unwrap();
    let placement = roomy.placement.unwrap();
    assert!(roomy.is_largest && (30..48).contains(&placement.cpu_layers));
    assert!(
        placement
            .command("m.gguf")
            .contains(&format!("--n-cpu-moe {} ", placement.cpu_layers))
    );
    assert!(
        fit(None, Some(16))
            .unwrap()
            .placement
            .unwrap()
            .command("m.gguf")
            .contains("-ngl 0 ")
    );
    let refusal = fit(Some(4), None).err().unwrap().to_string();
    assert!(
        refusal.contains("--ram ") && !refusal.contains("no --vram"),
        "{refusal}"
    );
}
