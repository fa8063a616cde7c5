"""One address with several shards behind it: a clustered server, or a proxy."""

import pytest
import redis
from django.core.exceptions import ImproperlyConfigured
from django_redis.pool import ConnectionFactory

from tests.support.callers import Loader, eventually, spawn
from tests.support.exercise import exercise
from tests.support.internals import is_listening
from tests.support.proxy import Proxy
from tests.support.site import Site, is_hit, template
from tests.support.topologies import config_for

KEYS = [f"k{n}" for n in range(20)]
ENDPOINTS = ["one_endpoint", pytest.param("twemproxy", marks=pytest.mark.slow)]


@pytest.fixture(params=ENDPOINTS)
def deployment(request, deploy):
    return deploy(request.param)


@pytest.fixture
def configure(configure, flavoured):
    return lambda *args, **kwargs: flavoured(configure(*args, **kwargs))


@pytest.mark.parametrize("cap", [None, 4])
def test_every_script(configure, cap):
    exercise(configure(MAX_CONCURRENT_REBUILDS=cap), scans=False)


def test_pages_and_fragments(cache, settings, flavour):
    site = Site(settings, "middleware", flavour == "async")
    fragment = template("{% load stampede %}{% cache_flexible 60 600 f %}x{% endcache_flexible %}")
    site.page(lambda request: fragment.render({}))
    assert site.get().content == b"x"
    assert is_hit(site.get())


def test_each_key_of_a_batch_reaches_its_shard(cache, deployment):
    cache.set_many(dict.fromkeys(KEYS, 1))
    assert [cache.client.get(key) for key in KEYS] == [1] * 20
    assert cache.delete_many(KEYS) == 20
    assert not any(node.client().keys(cache.make_key("*")) for node in deployment.primaries)


@pytest.mark.parametrize("change", ["mark_stale", "delete"])
def test_a_rebuild_is_fenced_on_any_shard(cache, change):
    load = Loader(lambda missing: dict.fromkeys(KEYS, "old"), held=True)
    leader = spawn(cache.remember_many, KEYS, 60, load)
    load.wait_until_running()
    for key in KEYS:
        getattr(cache, change)(key)
    load.finish()
    leader.result()
    assert cache.get_many(KEYS) == {}


@pytest.mark.parametrize("deployment", ENDPOINTS[1:], indirect=True)
def test_what_a_proxy_cannot_do_is_refused(configure):
    cache = configure(options={"IGNORE_EXCEPTIONS": True})
    for call in (cache.clear, lambda: cache.delete_pattern("*")):
        with pytest.raises(ImproperlyConfigured, match="proxy over several shards"):
            call()


@pytest.mark.parametrize("deployment", ENDPOINTS[:1], indirect=True)
class TestClustered:
    def test_the_local_tier(self, configure):
        exercise(configure(LOCAL={}))

    def test_a_prefix_that_splits_a_key_from_its_lease_is_refused(self, configure):
        cache = configure(params={"KEY_PREFIX": "a{}"}, options={"IGNORE_EXCEPTIONS": True})
        with pytest.raises(ImproperlyConfigured, match="KEY_PREFIX"):
            cache.delete("k")

    def test_a_server_that_becomes_clustered(self, configure, deployment, start_server):
        with Proxy(start_server().port) as address:
            cache = configure(config_for(address.url))
            cache.set_many(dict.fromkeys(KEYS, 1))
            address.upstream = deployment.primaries[0].port
            address.hang_up()
            cache.set_many(dict.fromkeys(KEYS, 2))
            assert cache.get_many(KEYS) == dict.fromkeys(KEYS, 2)

    def test_a_factory_that_makes_a_cluster_client(self, configure):
        cache = configure(options={"CONNECTION_FACTORY": f"{__name__}.ClusterFactory"})
        exercise(cache)
        assert eventually(lambda: is_listening(cache))


class ClusterFactory(ConnectionFactory):
    def connect(self, url):
        return redis.RedisCluster.from_url(url)


@pytest.mark.parametrize("deployment", ["standalone"], indirect=True)
def test_on_one_server_a_batch_stays_one_script(cache, server):
    cache.set_many(dict.fromkeys(KEYS, 1))
    server.config_resetstat()
    cache.delete_many(KEYS)
    assert server.info("commandstats")["cmdstat_evalsha"]["calls"] == 1
    assert server.keys(f"{cache.key_prefix}*") == []
