//! The best recipe that fits a machine. Each split of the experts gives one knapsack for the GPU and one for RAM.

use anyhow::{Result, anyhow};

use super::knapsack::{self, Menu};
use super::machine::{CACHE_PADDING, GPU, Host, Machine, RAM, Role};
use super::{Planner, Recipe};
use crate::quant::GgmlType;

const MIB: u64 = 1 << 20;
/// More than any model needs, in MiB.
const MOST_MEMORY: u64 = 1 << 30;

/// The menus that share one side's memory, as indices, and the bytes that they may take.
type Knapsack = (Vec<usize>, u64);

impl<'a> Planner<'a> {
    /// Of equally good recipes it takes the one with the most experts on the GPU.
    pub fn fit(&self, machine: Machine) -> Result<Recipe<'a>> {
        let host = Host::new(machine, self.report)?;
        let menus_of =
            |members: &[usize]| Vec::from_iter(members.iter().map(|&at| self.menus[at].clone()));
        // The frontier is nearly as good as the solution, and far quicker.
        let rough_cost = |(members, bytes): &Knapsack| cost_within(&menus_of(members), *bytes);
        let splits = self
            .splits(host)
            .map(|sides| (sides.iter().map(rough_cost).sum::<f64>(), sides));
        let (_, best) = splits
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .ok_or_else(|| self.explain_lack(host))?;

        // What is not loaded takes no memory, and gets its best type.
        let mut picks = Vec::from_iter(self.menus.iter().map(|menu| menu.len() - 1));
        for (members, bytes) in best {
            let solution =
                knapsack::solve(&menus_of(&members), 0..=bytes).expect("the smallest types fit");
            for (menu, pick) in members.into_iter().zip(solution) {
                picks[menu] = pick;
            }
        }
        let mut recipe = self.recipe(&picks);
        recipe.is_largest = recipe.file_bytes == *self.feasible().end();
        let tensors = self.copied.iter().chain(&recipe.choices);
        recipe.placement = Some(host.place(tensors.map(|it| (it.name, it.bytes))));
        Ok(recipe)
    }

    /// Gives both knapsacks for each number of layers in RAM at which the smallest types fit.
    fn splits(&self, host: Host<'a>) -> impl Iterator<Item = [Knapsack; 2]> {
        let copied = Vec::from_iter(self.copied.iter().map(|it| (host.role(it.name), it.bytes)));
        // Tied tensors are of one layer and one FFN or mixer, so they have one role.
        let roles: Vec<Role> = self
            .choices
            .iter()
            .map(|offers| host.role(offers[0][0].name))
            .collect();
        host.cpu_layer_counts().filter_map(move |cpu_layers| {
            let mut placement = host.without_weights(cpu_layers);
            for &(role, bytes) in &copied {
                placement.add_weights(role, bytes);
            }
            let (mut members, mut smallest) = ([vec![], vec![]], [0; 2]);
            for (index, (menu, &role)) in self.menus.iter().zip(&roles).enumerate() {
                let Some((&side, further)) = host.sides(role, cpu_layers).split_first() else {
                    continue;
                };
                members[side].push(index);
                smallest[side] += menu[0].bytes;
                placement.weights[side] += menu[0].bytes;
                // The GPU's knapsack chooses a tied table's type, so RAM keeps room for any.
                for &side in further {
                    placement.weights[side] += menu[menu.len() - 1].bytes;
                }
            }
            let room = placement.room()?;
            Some([GPU, RAM].map(|side| (members[side].clone(), smallest[side] + room[side])))
        })
    }

    /// Names each single change after which the smallest file would fit.
    fn explain_lack(&self, host: Host<'a>) -> anyhow::Error {
        let machine = host.machine;
        let fits = |machine: Machine| {
            Host::new(machine, self.report).is_ok_and(|host| self.splits(host).next().is_some())
        };
        let mut changes = vec![];
        let steps = host.context() / CACHE_PADDING;
        let context_at = |cut: u64| (steps - cut) * CACHE_PADDING;
        let cut = least(steps - 1, |cut| {
            fits(Machine {
                context: Some(context_at(cut)),
                ..machine
            })
        });
        changes.extend(cut.map(|cut| format!("--context {}", context_at(cut))));
        if fits(Machine {
            cache_type: GgmlType::Q8_0,
            ..machine
        }) {
            changes.push("--cache-type q8_0".into());
        }
        if machine.vram.is_some() {
            let vram = least(MOST_MEMORY, |mib| {
                fits(Machine {
                    vram: Some(mib * MIB),
                    ..machine
                })
            });
            changes.extend(vram.map(|mib| format!("--vram {mib}MiB")));
        }
        let ram = least(MOST_MEMORY, |mib| {
            fits(Machine {
                ram: Some(mib * MIB),
                ..machine
            })
        });
        changes.extend(ram.map(|mib| format!("--ram {mib}MiB")));
        if ram.is_none() {
            let alone = least(MOST_MEMORY, |mib| {
                fits(Machine {
                    vram: None,
                    ram: Some(mib * MIB),
                    ..machine
                })
            });
            changes.extend(alone.map(|mib| format!("--ram {mib}MiB and no --vram")));
        }
        anyhow!(
            "no file of these types fits with a context of {}; the smallest would with {}",
            host.context(),
            changes.join(", or with ")
        )
    }
}

fn cost_within(menus: &[Menu], bytes: u64) -> f64 {
    let frontier = knapsack::frontier(menus);
    let fitting = frontier.iter().rfind(|total| total.bytes <= bytes);
    fitting.map_or(f64::INFINITY, |total| total.cost)
}

/// Bisects for the least number from 1 to `most` that is enough.
fn least(most: u64, is_enough: impl Fn(u64) -> bool) -> Option<u64> {
    let (mut low, mut high) = (0, Some(most).filter(|&most| most > 0 && is_enough(most))?);
    while high - low > 1 {
        match low.midpoint(high) {
            middle if is_enough(middle) => high = middle,
            middle => low = middle,
        }
    }
    Some(high)
}
