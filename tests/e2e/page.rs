//! The status page, in Chromium.

use anyhow::Result;
use rayfleet_lab::{Browser, Fleet};
use serde_json::json;

use crate::support::{
    example::{Example, NAME, apply_many},
    objects::text,
};

const MARKUP: &str = "<img src=x onerror=alert(1)><b>no model</b>";

pub async fn it_follows_a_failover_and_shows_rays_markup_as_text(fleet: &mut Fleet) -> Result<()> {
    let broken = format!("def broken(args):\n    raise RuntimeError('{MARKUP}')\n\n\napp = ");
    let example = Example::read()?.with_code_edit("app = ", &broken);
    let other = (example
        .clone()
        .named("sentiment")
        .without_standby()
        .with("rollout.autoRollback", json!(false)))
    .with(
        "placement.memberSelector.matchLabels",
        json!({"topology.kubernetes.io/region": "north"}),
    );
    other.apply(fleet).await?;
    example.deploy(fleet).await?;
    fleet.until_copies("sentiment", &["north active Serving 100%"]).await?;
    let (browser, page) = (
        Browser::start(&fleet.lab).await?,
        format!("https://{}/", fleet.control_plane.address),
    );
    browser
        .open(&format!(
            "{page}#token={}",
            fleet.api_token("page", "viewer", "*").await?
        ))
        .await?;
    browser
        .until_text("[data-member=east]", "Serving active 100% of traffic")
        .await?;
    browser
        .until_text("[data-member=west]", "Serving standby no traffic")
        .await?;
    browser.until_text("#unprotected", "if north were lost").await?;
    browser.evaluate("window.wasNotReloaded = true").await?;

    fleet.member("east")?.kill().await?;
    browser.until_text("[data-member=east]", "Lost standby").await?;
    browser
        .until_text("[data-member=west]", "Serving active 100% of traffic")
        .await?;
    browser.until_text("[data-member=north]", "Starting standby").await?;
    browser.until_text("#members", "Silent").await?;
    browser.screenshot("failover", 690).await?;
    browser
        .evaluate(&format!("document.querySelector('a[href$={NAME}]').click()"))
        .await?;
    browser.until_text("#service", "standby -> active").await?;
    browser.screenshot("timeline", 1300).await?;

    let config =
        text(&other.service["spec"]["rayService"]["serveConfigV2"]).replace("word_count:app", "word_count:broken");
    other
        .with("rayService.serveConfigV2", config.into())
        .apply(fleet)
        .await?;
    browser.evaluate("location.hash = '#/default/sentiment'").await?;
    browser.until_text("#service", MARKUP).await?;
    browser.screenshot("error", 1100).await?;
    assert_eq!(
        browser
            .evaluate("[document.querySelectorAll('img, b').length, window.wasNotReloaded]")
            .await?,
        json!([0, true])
    );
    Ok(())
}

pub async fn it_asks_for_a_token_and_stays_small_with_a_thousand_services(fleet: &mut Fleet) -> Result<()> {
    apply_many(fleet, 1000).await?;
    let (browser, page) = (
        Browser::start(&fleet.lab).await?,
        format!("https://{}/", fleet.control_plane.address),
    );
    let fill = async |field: &str, value: &str, then: &str| {
        browser
            .evaluate(&format!(
                "(it => (it.value = {}, it.{then}))(document.getElementById('{field}'))",
                json!(value)
            ))
            .await
    };
    browser.open(&page).await?;
    browser.until_text("main", "Sign in").await?;
    browser.screenshot("sign-in", 420).await?;
    fill("token", "a guess", "form.requestSubmit()").await?;
    browser.until_text("#refusal", "no API token").await?;
    fill(
        "token",
        &fleet.api_token("page", "viewer", "default").await?,
        "form.requestSubmit()",
    )
    .await?;
    browser.until_text("#pager", "1–25 of 1000").await?;
    browser.screenshot("thousand", 1700).await?;
    let elsewhere =
        format!("performance.getEntriesByType('resource').filter(it => !it.name.startsWith('{page}')).length");
    assert_eq!(
        browser
            .evaluate(&format!(
                "[document.querySelectorAll('#grid tbody tr').length, {elsewhere}]"
            ))
            .await?,
        json!([25, 0])
    );
    browser
        .evaluate("document.querySelector('#pager button:last-child').click()")
        .await?;
    browser.until_text("#grid", "default/s0049").await?;
    fill("filter", "s0987", "dispatchEvent(new Event('input'))").await?;
    browser.until_text("#grid tbody tr:only-child", "default/s0987").await?;

    fleet.control_plane.kill().await?;
    browser.until_text("#link", "Not live").await?;
    fleet.start_control_planes().await?;
    fleet.rayfleet(&["delete", "service", "s0987"]).await?;
    browser.until_text("#grid", "No service matches").await?;
    fleet.rayfleet(&["revoke", "viewer/page"]).await?;
    browser.until_text("#refusal", "was revoked").await
}
