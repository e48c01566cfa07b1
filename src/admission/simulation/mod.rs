//! Tests of what admission promises, in a simulated fleet. Every run also checks that conflicting jobs
//! never overlap and that no bound of the pool is passed. All times are simulated.

mod batches;
mod broker;
mod fairness;
mod fleet;
mod redis;
mod scenario;

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use super::{BatchSettings, Mode, QueueSettings};
use fleet::Fleet;
use scenario::{Setup, Work};

/// An owner of locks that is no replica of the fleet.
const OUTSIDER: (usize, u64) = (usize::MAX, 0);

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn writes(keys: &[&str], takes: Duration) -> Work {
    let locks = keys.iter().map(|key| ((*key).to_owned(), Mode::Exclusive)).collect();
    Work { locks, takes, ..Work::default() }
}

fn shares(lock: &str, takes: Duration) -> Work {
    Work { locks: vec![(lock.to_owned(), Mode::Shared)], takes, ..Work::default() }
}

/// Jobs that each have a key of their own.
fn cold(count: usize) -> impl Iterator<Item = Work> {
    (0..count).map(|n| writes(&[&format!("cold-{n}")], ms(1)))
}

fn replicas(replicas: usize) -> Setup {
    Setup { replicas, ..Setup::default() }
}

fn deferrals(fleet: &Fleet, jobs: Range<usize>) -> usize {
    fleet.history[jobs].iter().map(|job| job.deferrals as usize).sum()
}

fn ran_in_order(fleet: &Fleet, jobs: Range<usize>) -> bool {
    fleet.history[jobs].is_sorted_by_key(|job| job.started.unwrap().1)
}

#[test]
fn any_mix_of_jobs_and_faults_commits_each_job_once() {
    let seeds = std::env::var("LEASEHOLD_TEST_SEEDS").map_or(40, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let mut rng = Rng::with_seed(seed);
        let prefetch = rng.bool().then(|| rng.usize(1..40));
        let mut fleet = Fleet::new(Setup {
            replicas: rng.usize(1..=3),
            pool: rng.usize(1..12),
            slots: vec![64, rng.usize(1..4)],
            shared_handler: None,
            batch: (seed % 2 == 1)
                .then(|| BatchSettings { size: rng.usize(1..30), wait: ms(rng.u64(..400)) }),
            queue: QueueSettings {
                prefetch,
                budget: rng.usize(2000..100_000),
                largest_body: 1000,
                is_fair: rng.bool(),
                has_priorities: rng.bool(),
                has_overflow_queues: rng.u8(..5) > 0,
            },
            max_wait: ms([300, 300_000][rng.usize(..2)]),
            round_trip: Duration::from_micros(rng.u64(100..4000)),
            to_broker: Duration::from_micros(500 * (1 + seed % 8)),
            faults: 15,
            seed,
        });
        fleet.redis.interval = ms(20);
        let mut all = 0..0;
        for _burst in 0..6 {
            let work = (0..rng.usize(..80)).map(|_| {
                let mut names = ["a", "b", "c", "d", "e", "f"];
                rng.shuffle(&mut names[..]);
                let mut locks: Vec<_> = (names.iter().take(rng.usize(..4)))
                    .map(|name| {
                        (
                            (*name).to_owned(),
                            if rng.u8(..4) == 0 { Mode::Shared } else { Mode::Exclusive },
                        )
                    })
                    .collect();
                locks.extend((rng.u8(..8) == 0).then(|| ("rate".to_owned(), Mode::Shared)));
                let takes = ms([0, 0, 0, 1, 1, 5, 40, 600][rng.usize(..8)]);
                let (job_type, bytes) = (rng.usize(..2), rng.usize(..1000));
                Work {
                    job_type,
                    tenant: rng.usize(..3),
                    priority: rng.u8(..10) / 9,
                    locks,
                    takes,
                    bytes,
                    grouped: rng.u8(..4) > 0,
                    fails: rng.u8(..10) == 0,
                    fails_batch: rng.u8(..30) == 0,
                }
            });
            all.end = fleet.publish(work.collect::<Vec<_>>()).end;
            fleet.set_handler_up(1, rng.u8(..3) > 0);
            fleet.run_for(ms(rng.u64(..1500)));
            if rng.u8(..3) == 0 {
                fleet.stop(0);
                fleet.start_late(0);
            }
        }
        fleet.set_handler_up(1, true);
        fleet.finish(all, seconds(600));
        fleet.check_end();
    }
}

#[test]
fn one_replica_runs_the_jobs_of_a_key_in_order_whatever_their_types_and_commits() {
    for grouped in [false, true] {
        let mut fleet = Fleet::new(Setup { slots: vec![1, 1], ..Setup::default() });
        let work = |n: usize| Work {
            job_type: n % 3 / 2,
            grouped,
            ..writes(&["hot", &n.to_string()], ms(n as u64 % 2))
        };
        let jobs = fleet.publish((0..3000).map(work));
        fleet.finish(jobs.clone(), seconds(10));
        assert!(ran_in_order(&fleet, jobs));
        assert_eq!(fleet.redis.longest_line, 0);
    }
}

#[test]
fn adjacent_readers_start_together_and_none_passes_a_writer() {
    let mut fleet = Fleet::new(Setup::default());
    let mut work = vec![shares("k", ms(100)); 21];
    work[10] = writes(&["k"], ms(100));
    let jobs = fleet.publish(work);
    assert!(fleet.finish(jobs.clone(), seconds(1)) < ms(320));
    assert!(ran_in_order(&fleet, jobs));
}

#[test]
fn a_busy_key_costs_one_round_trip_a_job_and_goes_round_the_replicas() {
    let mut fleet = Fleet::new(Setup { round_trip: ms(2), ..replicas(3) });
    let jobs = fleet.publish(vec![writes(&["hot"], ms(0)); 3000]);
    fleet.run_for(seconds(1));

    // The outsider holds the key until it is released below, which shows that its wait was short.
    let asked = fleet.now;
    fleet.redis.ask(OUTSIDER, writes(&["hot"], ms(0)).locks, &[], asked);
    fleet.run_for(ms(3 * 30));
    assert!(fleet.redis.release(OUTSIDER, &[]), "a replica kept the key for too long");

    assert!(fleet.finish(jobs, seconds(60)) < ms(3000 * 2));
    assert!(
        fleet.redis.longest_line <= 4,
        "more waiters than one for each replica and the outsider"
    );
}

#[test]
fn a_key_that_is_served_faster_than_the_broker_copies_is_not_set_aside() {
    let mut fleet = Fleet::new(Setup::default());
    let work =
        |n: usize| Work { grouped: true, ..writes(&["hot"], ms(if n < 10 { 5 } else { 0 })) };
    let jobs = fleet.publish((0..6000).map(work));
    fleet.finish(jobs.clone(), seconds(1));
    assert_eq!(deferrals(&fleet, jobs), 0);
}

#[test]
fn grouped_jobs_need_few_commits_and_a_lone_one_is_no_slower() {
    let time = |grouped: bool, count: usize| {
        let mut fleet = Fleet::new(Setup { round_trip: ms(2), ..replicas(2) });
        let jobs = fleet.publish(
            (0..count).map(|n| Work { grouped, ..writes(&["hot", &n.to_string()], ms(0)) }),
        );
        (fleet.finish(jobs, seconds(60)), fleet.commits)
    };
    assert_eq!(time(true, 1), time(false, 1));
    let (took, commits) = time(true, 10_000);
    assert!(took < seconds(1) && commits < 100, "{took:?}, {commits} commits");
}

#[test]
fn a_slow_member_holds_up_neither_those_before_it_nor_the_keys_of_those_behind() {
    let mut fleet = Fleet::new(Setup::default());
    let work = |n: usize| Work {
        grouped: true,
        ..writes(&["hot", &n.to_string()], ms(if n == 50 { 5000 } else { 0 }))
    };
    let jobs = fleet.publish((0..60).map(work));
    fleet.finish(0..50, ms(80));
    let answer = fleet.redis.ask(OUTSIDER, writes(&["49", "51"], ms(0)).locks, &[], fleet.now);
    assert!(matches!(answer, redis::Answer::Granted));
    fleet.redis.release(OUTSIDER, &[]);
    fleet.finish(jobs, seconds(6));
}

#[test]
fn new_tenants_get_past_thousands_that_wait_for_their_rate() {
    let mut fleet = Fleet::new(Setup::default());
    fleet.redis.interval = seconds(4);
    let tenant = |n: usize| shares(&format!("rate-{n}"), ms(1));
    let old = fleet.publish((0..10_000).map(|n| tenant(n / 2)));
    let new = fleet.publish((5000..5020).map(tenant));
    fleet.finish(new, seconds(2));
    fleet.finish(old.clone(), seconds(5));
    assert!(deferrals(&fleet, old) <= 2 * 5000);
}

#[test]
fn cold_jobs_get_past_one_waiter_on_each_of_thousands_of_held_keys() {
    let mut fleet = Fleet::new(Setup::default());
    let work: Vec<_> = (0..4000).map(|n| writes(&[&n.to_string()], ms(1))).collect();
    fleet.redis.hold(
        OUTSIDER,
        work.iter().flat_map(|work| work.locks.clone()).collect(),
        fleet.now,
    );
    let held = fleet.publish(work);
    let cold = fleet.publish(cold(20));
    fleet.finish(cold, seconds(16));
    fleet.redis.release(OUTSIDER, &[]);
    fleet.finish(held, seconds(30));
}

#[test]
fn a_type_that_is_full_or_down_holds_up_no_other_on_its_queue() {
    for (count, is_up, limit) in
        [(100, true, ms(50)), (5000, true, seconds(1)), (5000, false, seconds(4))]
    {
        let mut fleet = Fleet::new(Setup { slots: vec![1, 1], ..Setup::default() });
        fleet.set_handler_up(0, is_up);
        fleet.publish(vec![Work { takes: ms(200), ..Work::default() }; count]);
        let other = fleet.publish([Work { job_type: 1, ..Work::default() }]);
        fleet.finish(other, limit);
    }
}

#[test]
fn a_fast_type_that_fills_the_pool_does_not_starve_another() {
    let queue = QueueSettings { prefetch: Some(5000), ..Setup::default().queue };
    let mut fleet = Fleet::new(Setup { pool: 8, slots: vec![8, 8], queue, ..Setup::default() });
    fleet.publish(cold(4000).map(|work| Work { takes: ms(5), ..work }));
    fleet.run_for(ms(200));
    let other = fleet.publish([Work { job_type: 1, ..Work::default() }]);
    fleet.finish(other, ms(50));
}

#[test]
fn a_backlog_that_is_in_nobodys_way_stays_in_the_broker() {
    let mut fleet = Fleet::new(Setup { slots: vec![2], ..Setup::default() });
    let jobs = fleet.publish(vec![Work { takes: ms(200), bytes: 1, ..Work::default() }; 300]);
    fleet.finish(jobs.clone(), seconds(31));
    assert_eq!((fleet.most_bytes, deferrals(&fleet, jobs)), (4, 0));
}

#[test]
fn a_window_that_was_widened_for_fast_jobs_stays_narrow_once_slow_ones_have_narrowed_it() {
    let mut fleet = Fleet::new(Setup { pool: 8, ..replicas(2) });
    let fast = fleet.publish(cold(3000));
    fleet.publish(vec![Work { takes: ms(50), bytes: 1, ..Work::default() }; 3000]);
    fleet.finish(fast, seconds(1));
    fleet.run_for(ms(1500));
    assert!(std::mem::take(&mut fleet.most_bytes) > 500);
    fleet.run_for(seconds(3));
    assert!(fleet.most_bytes <= 32, "{}", fleet.most_bytes);
}

fn two_types_on_one_handler() -> Fleet {
    Fleet::new(Setup { slots: vec![2, 2], shared_handler: Some(2), ..Setup::default() })
}

#[test]
fn a_type_is_found_behind_the_backlog_that_fills_its_handler() {
    let mut fleet = two_types_on_one_handler();
    fleet.publish(vec![Work { takes: seconds(1), ..Work::default() }; 100]);
    let other = fleet.publish([Work { job_type: 1, ..Work::default() }]);
    fleet.finish(other, ms(2100));
}

#[test]
fn a_shared_handler_looks_a_few_jobs_ahead_before_its_first_run_ends_and_no_further() {
    let mut fleet = two_types_on_one_handler();
    let jobs = fleet.publish(vec![Work { takes: seconds(120), bytes: 1, ..Work::default() }; 20]);
    fleet.finish(jobs, seconds(1201));
    // The first, narrower windows come on top.
    let held = fleet.most_bytes;
    assert!((2 * super::tuning::FIRST_LOOK_AHEAD..20).contains(&held), "{held}");
}

#[test]
fn a_hot_key_keeps_its_pace_whatever_its_backlog_and_cold_jobs_get_past() {
    let fixed = QueueSettings { prefetch: Some(16), ..Setup::default().queue };
    let cases =
        [(1000, replicas(2)), (6000, replicas(2)), (600, Setup { queue: fixed, ..replicas(2) })];
    for (backlog, setup) in cases {
        let run_time = ms(if setup.queue.prefetch.is_some() { 50 } else { 4 });
        let mut fleet = Fleet::new(setup);
        let hot = fleet.publish(vec![writes(&["hot"], run_time); backlog]);
        let cold = fleet.publish(cold(20));
        fleet.finish(cold, seconds(3));
        fleet.finish(hot.clone(), (run_time * backlog as u32).mul_f64(1.1));
        assert!(deferrals(&fleet, hot) < 3 * backlog, "{backlog}");
    }
}

#[test]
fn a_slow_start_does_not_leave_a_key_idle_for_long() {
    let mut fleet = Fleet::new(Setup::default());
    let jobs = fleet.publish((0..3000).map(|n| writes(&["hot"], ms(if n < 2 { 200 } else { 0 }))));
    fleet.finish(jobs, seconds(5));
}

#[test]
fn a_stuck_key_does_not_set_its_backlog_churning() {
    let queue = QueueSettings { prefetch: Some(100), ..Setup::default().queue };
    let mut fleet = Fleet::new(Setup { queue, ..Setup::default() });
    fleet.redis.hold(OUTSIDER, writes(&["hot"], ms(0)).locks, fleet.now);
    let hot = fleet.publish(vec![writes(&["hot"], ms(0)); 3000]);
    fleet.run_for(seconds(60));
    assert!((1..6 * 3000).contains(&deferrals(&fleet, hot.clone())));
    fleet.redis.release(OUTSIDER, &[]);
    fleet.finish(hot, seconds(65));
}

#[test]
fn a_deferred_job_is_not_passed_for_ever_by_newer_ones() {
    let queue = QueueSettings { prefetch: Some(16), ..Setup::default().queue };
    let mut fleet = Fleet::new(Setup { queue, ..Setup::default() });
    let first = fleet.publish(vec![writes(&["hot"], ms(50)); 100]);
    // Twice as many keep coming as the key can serve.
    for _ in 0..150 {
        fleet.publish(vec![writes(&["hot"], ms(50)); 4]);
        fleet.run_for(ms(100));
    }
    assert!(deferrals(&fleet, first.clone()) > 0);
    fleet.finish(first, Duration::ZERO);
}

#[test]
fn a_stuck_key_does_not_stall_the_other_keys_of_its_waiters() {
    let mut fleet = Fleet::new(Setup::default());
    fleet.redis.hold(OUTSIDER, writes(&["stuck"], ms(0)).locks, fleet.now);
    fleet.publish(vec![writes(&["other", "stuck"], ms(0)); 500]);
    let bystander = fleet.publish([writes(&["other"], ms(0))]);
    fleet.finish(bystander, ms(600));
}

#[test]
fn a_job_with_many_keys_gets_through_streams_of_slow_jobs_with_one() {
    let keys = ["a", "b", "c", "d"];
    let mut fleet = Fleet::new(replicas(2));
    let stream =
        |count| (0..count).map(|n: usize| writes(&[keys[n % 4]], ms(400 + 70 * (n as u64 % 4))));
    fleet.publish(stream(8));
    let wide = fleet.publish([writes(&keys, ms(1))]);
    fleet.publish(stream(400));
    fleet.finish(wide, seconds(10));
}

#[test]
fn a_writer_gets_through_endless_readers_on_other_replicas() {
    let mut fleet = Fleet::new(Setup { pool: 4, ..replicas(3) });
    let readers = |count| (0..count).map(|n: u64| shares("k", ms(180 + n % 5 * 10)));
    fleet.publish(readers(30));
    let writer = fleet.publish([writes(&["k"], ms(1))]);
    fleet.publish(readers(3000));
    fleet.finish(writer, seconds(2));
}

#[test]
fn a_job_gives_up_keys_that_it_has_no_slot_for_and_still_runs_before_younger_jobs() {
    let mut fleet = Fleet::new(Setup { pool: 1, ..Setup::default() });
    fleet.redis.hold(OUTSIDER, writes(&["k"], ms(0)).locks, fleet.now);
    let old = fleet.publish([writes(&["k"], ms(1))]);
    let young = fleet.publish(vec![Work { takes: seconds(2), ..Work::default() }; 10]);
    fleet.run_for(ms(100));
    fleet.redis.release(OUTSIDER, &[]);
    fleet.run_for(ms(400));

    let answer = fleet.redis.ask(OUTSIDER, writes(&["k"], ms(0)).locks, &[], fleet.now);
    assert!(matches!(answer, redis::Answer::Granted));
    fleet.redis.release(OUTSIDER, &[]);
    fleet.finish(old, seconds(2));
    assert!(fleet.history[young.start + 1].started.is_none());
}

#[test]
fn large_bodies_stay_within_their_bound_from_the_first() {
    let queue = QueueSettings { budget: 32 << 20, ..Setup::default().queue };
    let mut fleet = Fleet::new(Setup { queue, ..Setup::default() });
    let jobs =
        fleet.publish(vec![Work { takes: ms(100), bytes: 4_000_000, ..Work::default() }; 130]);
    fleet.finish(jobs, seconds(3));
    assert!(fleet.most_bytes <= 32 << 20, "{}", fleet.most_bytes);
}
