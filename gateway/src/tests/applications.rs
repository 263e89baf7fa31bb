//! A service with several applications.

use rayfleet_proto::{ApplicationRoute, Route, Tier};

use super::{
    harness::{Gateway, request, route},
    mock_copy::{Behaviour::*, MockCopy},
};
use crate::outlier::Standing;

/// Each copy has an application for each of these prefixes, and those in `down` do not serve.
fn with_applications(mut route: Route, down: [&[&str]; 2]) -> Route {
    for (backend, down) in route.backends.iter_mut().zip(down) {
        let application = |prefix: &str| ApplicationRoute {
            name: prefix.replace('/', "app-"),
            route_prefix: prefix.to_owned(),
            serving: !down.contains(&prefix),
        };
        backend.applications = ["/", "/big", "/big/small"].map(application).into();
    }
    route
}

async fn ask(gateway: &Gateway, path: &str) -> String {
    let mut request = request("GET", &[], "");
    *request.uri_mut() = path.parse().unwrap();
    gateway.outcome_of(request).await
}

#[tokio::test]
async fn a_request_goes_to_a_copy_in_which_its_own_application_serves() {
    let (first, second) = (MockCopy::start(Echo).await, MockCopy::start(Echo).await);
    let mut route = with_applications(route(&[&first, &second]), [&["/big"], &["/"]]);
    route.backends[1].set_tier(Tier::LastResort);
    let gateway = Gateway::start(route).await;
    for (path, expected) in [
        ("/", "200 0"),
        ("/big", "200 1"),
        ("/big/ask?q=1", "200 1"),
        ("/bigger", "200 0"),
        ("/big/small", "200 0"),
    ] {
        assert_eq!(ask(&gateway, path).await, expected, "{path}");
    }
}

#[tokio::test]
async fn one_applications_successes_do_not_hide_the_failures_of_another() {
    let (first, second) = (MockCopy::start(Echo).await, MockCopy::start(Echo).await);
    let route = with_applications(route(&[&first, &second]), [&[], &[]]);
    let gateway = Gateway::start(route.clone()).await;
    let standing = || gateway.service().route().applications.worst_standing("0");
    for _ in 0..200 {
        if standing() == Standing::Outlier {
            break;
        }
        first.switch_to(Fail);
        assert_eq!(ask(&gateway, "/big").await, "200 1");
        first.switch_to(Echo);
        assert_eq!(ask(&gateway, "/").await, "200 0");
    }
    gateway.set(route);
    assert_eq!(standing(), Standing::Outlier);
}
