//! Tests of what admission promises for batches.

use super::*;

fn batched(replicas: usize) -> Fleet {
    let batch = Some(BatchSettings { size: 100, wait: ms(50) });
    Fleet::new(Setup { replicas, pool: 8, slots: vec![8, 8], batch, ..Setup::default() })
}

#[test]
fn a_backlog_runs_in_full_batches_and_a_few_jobs_wait_only_so_long() {
    let mut fleet = batched(1);
    let jobs = fleet.publish(cold(10_000));
    fleet.finish(jobs, ms(200));
    assert_eq!(fleet.calls, 100);

    let few = fleet.publish(cold(20));
    assert!(fleet.finish(few, ms(80)) >= ms(50));
    assert_eq!(fleet.calls, 101);
}

#[test]
fn the_jobs_of_one_key_share_batches_in_order_and_pass_no_other_job() {
    let mut fleet = batched(1);
    let work = |n| Work { job_type: usize::from(n % 250 == 249), ..writes(&["hot"], ms(1)) };
    let jobs = fleet.publish((0..1000).map(work));
    fleet.finish(jobs.clone(), seconds(1));
    assert!(ran_in_order(&fleet, jobs));
    assert_eq!(fleet.calls, 4 * (3 + 1));
}

#[test]
fn a_stuck_key_holds_up_no_other_job_of_its_batch() {
    for position in [0, 50] {
        let mut fleet = batched(1);
        fleet.redis.hold(OUTSIDER, writes(&["stuck"], ms(0)).locks, fleet.now);
        let before = fleet.publish(cold(position));
        let stuck = fleet.publish([writes(&["stuck"], ms(1))]);
        let after = fleet.publish(cold(99).skip(position));
        fleet.finish(before, ms(100));
        fleet.finish(after, ms(100));
        fleet.redis.release(OUTSIDER, &[]);
        fleet.finish(stuck, ms(50));
    }
}

#[test]
fn a_job_that_spoils_its_batch_is_found_by_halving() {
    let mut fleet = batched(1);
    let with_failure = |(n, work)| Work { fails_batch: n == 37, fails: n == 37, ..work };
    let jobs = fleet.publish(cold(100).enumerate().map(with_failure));
    fleet.finish(jobs, seconds(1));
    fleet.check_end();
    assert!(fleet.calls <= 1 + 2 * 7, "{}", fleet.calls);
}

#[test]
fn batches_stay_full_under_a_rate() {
    let mut fleet = batched(2);
    fleet.redis.interval = ms(200);
    let jobs = fleet.publish(vec![shares("rate", ms(1)); 3000]);
    fleet.finish(jobs, seconds(7));
    assert!(fleet.calls <= 34, "{}", fleet.calls);
}
