//! Which of a host's adapters is nearest to a rank.

use std::fs;

use super::ibv::Port;

/// The one of `ports` whose adapter is attached to the processor that this thread runs on. The
/// cores of a processor with several share them out.
pub(super) fn nearest<'a>(ports: &[&'a Port]) -> Option<&'a Port> {
    let cores = |port: &Port| {
        fs::read_to_string(format!("/sys/class/infiniband/{}/device/local_cpulist", port.device))
            .ok()
    };
    nearest_to(rustix::thread::sched_getcpu(), ports, cores)
}

fn nearest_to<'a>(
    core: usize,
    ports: &[&'a Port],
    cores_of: impl Fn(&Port) -> Option<String>,
) -> Option<&'a Port> {
    let place = |port: &'a Port| Some((port, place_in(&cores_of(port)?, core)?));
    let near: Vec<_> = ports.iter().copied().filter_map(place).collect();
    let &(_, place) = near.first()?;
    Some(near[place % near.len()].0)
}

/// The position of `core` in a list such as `0-3,8`. Some machines number their processors' cores
/// alternately, so the core's own number would not share them out.
fn place_in(list: &str, core: usize) -> Option<usize> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().position(|it| it == core)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::verbs::ibv::Fabric;

    #[test]
    fn the_cores_of_a_processor_share_out_its_adapters() {
        let ports =
            ["a", "b", "c", "d"].map(|name| Port::sample(name, Fabric::InfiniBand, "fe80::1"));
        let cores_of = |port: &Port| match port.device.as_str() {
            "a" => Some("1,3,8-9\n".into()),
            "b" | "c" => Some("0,2,4-5\n".into()),
            _ => None,
        };
        let choice =
            |core| nearest_to(core, &ports.each_ref(), cores_of).map_or("-", |it| &it.device);
        assert_eq!((0..10).map(choice).collect::<String>(), "bacabc--aa");
    }
}
