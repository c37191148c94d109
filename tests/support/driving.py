"""A run that is driven as a framework's adapter would drive it."""

from unilog.driver import Driver, Setup


def driven(*backends, **options):
    driver = Driver(Setup.of(backends, **options))
    driver.drive()
    return driver


def train(driver, steps, saved=None):
    driver.begin(0, saved)
    for _ in range(steps):
        driver.begin_batch()
        driver.run.log({"loss": 1})
        driver.end_batch(1, 1)
    driver.finish()
