//! Tests of what admission promises for tenants, priorities and backlogs that are set aside.

use super::*;
use crate::admission::interface::UsableSlots;

fn fair(replicas: usize) -> Setup {
    let queue = QueueSettings { is_fair: true, ..Setup::default().queue };
    Setup { replicas, pool: 16, slots: vec![16], queue, ..Setup::default() }
}

fn unfair(replicas: usize) -> Setup {
    Setup { queue: Setup::default().queue, ..fair(replicas) }
}

fn of_tenant(tenant: usize, takes: Duration) -> Work {
    Work { tenant, takes, ..Work::default() }
}

fn most_copies(fleet: &Fleet) -> u32 {
    fleet.history.iter().map(|job| job.deferrals).max().unwrap()
}

/// Checks that each tenant gets within a fifth of an equal share of the handler time in the next `time`.
#[track_caller]
fn assert_equal_shares(fleet: &mut Fleet, tenants: usize, time: Duration) {
    fleet.handler_time.clear();
    fleet.run_for(time);
    let equal = fleet.handler_time.values().sum::<Duration>() / tenants as u32;
    for tenant in 0..tenants {
        let own = fleet.handler_time.get(&tenant).copied().unwrap_or_default();
        assert!(own.abs_diff(equal) <= equal / 5, "{:?}", fleet.handler_time);
    }
}

#[test]
fn small_tenants_pass_a_backlog_that_is_copied_once_and_ends_no_later() {
    let mut fleet = Fleet::new(fair(1));
    let big = fleet.publish(vec![of_tenant(0, ms(20)); 20_000]);
    let small = fleet.publish((1..=20).map(|tenant| of_tenant(tenant, ms(20))));
    fleet.finish(small, ms(2600));

    fleet.run_for(seconds(1));
    let later = fleet.publish([of_tenant(21, ms(20))]);
    fleet.finish(later, ms(3 * 20));
    fleet.finish(big, seconds(25));
    assert!(fleet.now < ms(20 * 20_000 / 16).mul_f64(1.03), "{:?}", fleet.now);
    assert_eq!(most_copies(&fleet), 1);
    fleet.check_end();
}

#[test]
fn small_tenants_pass_a_backlog_that_waits_for_its_limit_with_no_setting() {
    let mut fleet = Fleet::new(unfair(1));
    fleet.redis.running = 8;
    let limited = |tenant: usize| shares(&format!("limit-{tenant}"), ms(20));
    let big = fleet.publish(vec![limited(0); 8000]);
    let small = fleet.publish((1..=20).map(limited));
    fleet.finish(small, ms(1400));
    fleet.finish(big, seconds(21));
    assert_eq!(most_copies(&fleet), 1);
}

#[test]
fn tenants_get_equal_handler_time_however_long_their_jobs_are_and_however_they_are_sent() {
    let times = [5, 20, 50, 200, 500];
    for (replicas, pool, is_interleaved) in
        [(1, 16, false), (3, 4, true), (1, 2, false), (2, 8, false)]
    {
        let mut fleet = Fleet::new(Setup { pool, ..fair(replicas) });
        let jobs_of = |tenant: usize| {
            let count = ((replicas * pool * 4500) as u64 / times[tenant]).max(1500);
            (0..count).map(move |n| (n * times[tenant], of_tenant(tenant, ms(times[tenant]))))
        };
        let mut work: Vec<_> = (0..5).flat_map(jobs_of).collect();
        if is_interleaved {
            work.sort_by_key(|(time, _)| *time);
        }
        fleet.publish(work.into_iter().map(|(_, work)| work));
        fleet.run_for(seconds(6));
        assert_equal_shares(&mut fleet, 5, seconds(6));
        assert!(most_copies(&fleet) <= 2);
    }
}

#[test]
fn tenants_get_equal_time_across_job_types_in_batches_and_under_one_limit() {
    let of_own_type = Fleet::new(Setup { slots: vec![16, 16], ..fair(1) });
    let batch = Some(BatchSettings { size: 10, wait: ms(20) });
    let in_batches = Fleet::new(Setup { batch, pool: 4, ..fair(1) });
    let mut limited = Fleet::new(fair(1));
    limited.redis.running = 4;
    let works: [fn(usize) -> Work; 3] = [
        |tenant| Work { job_type: tenant, ..of_tenant(tenant, ms([200, 20][tenant])) },
        |tenant| of_tenant(tenant, ms(100)),
        |tenant| Work { tenant, ..shares("limit", ms([60, 20][tenant])) },
    ];
    for (mut fleet, work) in [of_own_type, in_batches, limited].into_iter().zip(works) {
        fleet.publish((0..2).flat_map(|tenant| vec![work(tenant); 6000]));
        fleet.run_for(seconds(3));
        assert_equal_shares(&mut fleet, 2, seconds(8));
    }
}

#[test]
fn a_tenant_of_very_long_jobs_does_not_take_every_slot_before_the_first_ends() {
    let mut fleet = Fleet::new(fair(1));
    let quick = fleet.publish(vec![of_tenant(0, ms(20)); 6000]);
    fleet.run_for(seconds(2));
    fleet.publish(vec![of_tenant(1, seconds(3600)); 100]);
    fleet.finish(quick, seconds(20));
}

#[test]
fn a_backlog_moves_on_through_an_endless_stream_of_new_tenants_of_which_none_is_copied() {
    let mut fleet = Fleet::new(fair(1));
    let big = fleet.publish(vec![of_tenant(0, ms(20)); 5]);
    fleet.publish(vec![of_tenant(0, ms(20)); 20]);
    let singles = fleet.publish((1..20_000).map(|tenant| of_tenant(tenant, ms(20))));
    fleet.finish(big, seconds(15));
    fleet.finish(singles.clone(), seconds(26));
    assert_eq!(deferrals(&fleet, singles), 0);
}

#[test]
fn a_new_tenant_passes_more_backlogs_than_there_are_overflow_queues() {
    for is_interleaved in [false, true] {
        let mut fleet = Fleet::new(fair(1));
        let tenant = |n: usize| if is_interleaved { n % 100 } else { n / 200 };
        let big = fleet.publish((0..20_000).map(|n| of_tenant(tenant(n), ms(20))));
        let small = fleet.publish([of_tenant(100, ms(20))]);
        fleet.finish(small, seconds(5));
        fleet.finish(big, seconds(25));
        assert!(most_copies(&fleet) <= 2);
    }
}

#[test]
fn a_replica_that_starts_late_takes_its_share_of_a_backlog_that_is_set_aside() {
    let mut fleet = Fleet::new(fair(2));
    fleet.stop(1);
    let jobs = fleet.publish(vec![of_tenant(0, ms(100)); 6000]);
    fleet.run_for(seconds(3));
    assert!(deferrals(&fleet, jobs.clone()) > 5000);

    fleet.start_late(1);
    let left = fleet.history.iter().filter(|job| job.settled.is_none()).count() as u32;
    fleet.finish(jobs, (ms(100) * left / 32).mul_f64(1.15));
}

#[test]
fn a_key_keeps_its_order_through_its_overflow_queue_while_more_jobs_come() {
    let mut fleet = Fleet::new(Setup::default());
    let hot = |count| vec![writes(&["hot"], ms(2)); count];
    let mut jobs = fleet.publish(hot(3000));
    for _ in 0..200 {
        jobs.end = fleet.publish(hot(15)).end;
        fleet.run_for(ms(50));
    }
    fleet.finish(jobs.clone(), seconds(5));
    assert!(deferrals(&fleet, jobs.clone()) > 2000 && ran_in_order(&fleet, jobs));
}

#[test]
fn the_backlog_of_a_stuck_key_holds_up_no_other_backlog_even_of_its_own_tenant() {
    for setup in [unfair(1), fair(1)] {
        let mut fleet = Fleet::new(setup);
        fleet.redis.hold(OUTSIDER, writes(&["stuck"], ms(0)).locks, fleet.now);
        let before = fleet.publish(vec![of_tenant(0, ms(20)); 3000]);
        let stuck = fleet.publish(vec![writes(&["stuck"], ms(1)); 3000]);
        let after = fleet.publish(vec![writes(&["busy"], ms(2)); 3000]);
        fleet.finish(before, seconds(5));
        fleet.finish(after, seconds(9));
        fleet.redis.release(OUTSIDER, &[]);
        fleet.finish(stuck, seconds(5));
        assert!(most_copies(&fleet) <= 2);
    }
}

/// The distances to the broker make the ticks fall on every stage of a copy, as when the window has just been emptied.
#[test]
fn the_oldest_jobs_of_a_long_backlog_stay_while_the_rest_is_set_aside() {
    for to_broker in (1..=25).map(ms) {
        let queue = QueueSettings { prefetch: Some(16), ..Setup::default().queue };
        let mut fleet = Fleet::new(Setup { queue, to_broker, ..unfair(1) });
        let first = fleet.publish(vec![writes(&["first"], seconds(5)); 200]);
        let second = fleet.publish(vec![writes(&["second"], seconds(5)); 200]);
        fleet.run_for(seconds(4));
        for backlog in [first, second] {
            let copies: Vec<_> = fleet.history[backlog].iter().map(|job| job.deferrals).collect();
            assert!(copies[..2] == [0, 0] && copies.contains(&1), "{to_broker:?}: {copies:?}");
        }
    }
}

#[test]
fn with_no_overflow_queues_a_stuck_key_is_passed_and_a_moving_one_keeps_its_order() {
    let queue =
        QueueSettings { has_overflow_queues: false, prefetch: Some(32), ..Setup::default().queue };
    let mut fleet = Fleet::new(Setup { queue, ..Setup::default() });
    let moving = fleet.publish(vec![writes(&["hot"], ms(20)); 200]);
    fleet.finish(moving.clone(), seconds(5));
    assert!(ran_in_order(&fleet, moving));

    fleet.redis.hold(OUTSIDER, writes(&["hot"], ms(0)).locks, fleet.now);
    fleet.publish(vec![writes(&["hot"], ms(20)); 200]);
    let cold = fleet.publish(cold(5));
    fleet.finish(cold, seconds(2));
}

#[test]
fn in_an_alarm_of_the_broker_a_backlog_runs_on_but_for_the_window_that_was_being_copied() {
    for (setup, work) in [(fair(1), of_tenant(0, ms(20))), (unfair(1), writes(&["hot"], ms(1)))] {
        let mut fleet = Fleet::new(setup);
        fleet.raise_alarm(seconds(40));
        let jobs = fleet.publish(vec![work; 12_000]);
        fleet.run_for(seconds(30));
        let unsettled = fleet.history.iter().filter(|job| job.settled.is_none()).count();
        assert!((1..=1100).contains(&unsettled), "{unsettled}");
        fleet.finish(jobs, seconds(15));
        fleet.check_end();
    }
}

#[test]
fn in_an_alarm_of_the_broker_other_jobs_still_pass_a_stuck_key() {
    for (prefetch, stuck) in [(None, 6000), (Some(4), 50)] {
        let queue = QueueSettings { prefetch, ..Setup::default().queue };
        let mut fleet = Fleet::new(Setup { queue, ..unfair(1) });
        fleet.raise_alarm(seconds(40));
        fleet.redis.hold(OUTSIDER, writes(&["stuck"], ms(0)).locks, fleet.now);
        fleet.publish(vec![writes(&["stuck"], ms(1)); stuck]);
        let cold = fleet.publish(cold(5));
        fleet.finish(cold, seconds(15));
    }
}

#[test]
fn a_lone_backlog_of_large_bodies_fills_the_slots_however_many_overflow_queues_are_empty() {
    let queue = QueueSettings { budget: 32 << 20, ..fair(1).queue };
    let mut fleet = Fleet::new(Setup { queue, ..fair(1) });
    let earlier = fleet.publish((0..4000).map(|n| of_tenant(n / 200, ms(20))));
    fleet.finish(earlier, seconds(6));
    fleet.run_for(seconds(3));

    let large = fleet.publish(vec![Work { bytes: 1 << 20, ..of_tenant(0, ms(100)) }; 1600]);
    fleet.finish(large.clone(), seconds(11));
    assert!(deferrals(&fleet, large) > 1000);
}

#[test]
fn an_urgent_job_takes_the_next_slot_whatever_its_type() {
    let queue = QueueSettings { has_priorities: true, ..Setup::default().queue };
    for job_type in [0, 1] {
        let setup = Setup { slots: vec![8, 8], shared_handler: Some(8), queue, ..Setup::default() };
        let mut fleet = Fleet::new(setup);
        let slow = |n: u64| Work {
            job_type: n as usize % 2,
            takes: ms(1000 + 10 * n),
            bytes: 1,
            ..Work::default()
        };
        fleet.publish((0..60).map(slow));
        fleet.run_for(ms(500));
        let urgent = fleet.publish([Work { job_type, priority: 9, ..Work::default() }]);
        fleet.finish(urgent.clone(), seconds(1));
        assert_eq!(fleet.history[urgent.start].started.unwrap().1, 8 + 1);
        assert!(fleet.most_bytes <= 16, "{}", fleet.most_bytes);
    }
}

#[test]
fn only_jobs_that_could_run_count_as_usable_slots() {
    let cases = [
        (of_tenant(0, seconds(60)), 5000),
        (writes(&["hot"], seconds(60)), 1),
        (shares("limit", seconds(60)), 20),
    ];
    for setup in [unfair(1), fair(1)] {
        for (work, expected) in cases.clone() {
            let mut fleet = Fleet::new(setup.clone());
            fleet.redis.running = 20;
            fleet.publish(vec![work; 5000]);
            fleet.run_for(seconds(3));
            let UsableSlots { held, ready } = fleet.admission(0).usable_slots(0);
            assert_eq!(held + ready, expected);
        }
    }
}

#[test]
fn the_busiest_tenants_are_listed_with_their_jobs_that_are_set_aside() {
    let mut fleet = Fleet::new(fair(1));
    fleet.publish(
        [(0, 500), (1, 3000), (2, 3)]
            .into_iter()
            .flat_map(|(tenant, count)| vec![of_tenant(tenant, seconds(60)); count]),
    );
    fleet.run_for(seconds(3));
    let tenants = fleet.admission(0).busiest_tenants(0, 2);
    let jobs: Vec<_> =
        tenants.iter().map(|it| (&*it.tenant, it.running + it.held + it.set_aside)).collect();
    assert_eq!(jobs, [("1", 3000), ("0", 500)]);
}
