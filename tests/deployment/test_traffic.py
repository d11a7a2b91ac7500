import json
from collections import Counter

import pytest

from toolkit import BadInput
from toolkit.deployment.traffic import Traffic
from toolkit.deployment.traffic_file import read_traffic

COUNT_KEYS = ("calls", "requests", "frequency", "count")


def read(folder, content):
    (folder / "traffic.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_traffic(folder / "traffic.csv")


@pytest.mark.parametrize(
    "content",
    [
        "size,count\n1,1200\n8,30\n",
        '{"1": 1200, "8": 30}',
        *(json.dumps([{"batch_size": 1, key: 1200}, {"batch_size": 8, key: 30}]) for key in COUNT_KEYS),
        '{"batch_size":1,"count":1000}\n{"batch_size":8,"count":30}\n{"batch_size":1,"count":200}\n',
        '{"msg":"start"}\n{"batch_size":1,"count":1200}\n{"batch_size":8,"count":30}\n',
        "host,batch_size,request_count\na,1,1000\na,8,30\nb,1,200\n",
        "size,count\n(images),(calls)\n1,1200\n8,30\n",
        "batch size  count\nimages  calls\n1  1200\n8  30\n",
        "count size\n   1200 1\n     30 8\n",
        'Traffic\n2024-05-01\nsize,num_requests\n1,"1,200"\n8,30.0\n',
        "Row Labels\tCount of batch_size\n1\t1200\n8\t30\nGrand Total\t1230\n",
        " batch_size | count\n---+---\n 1 | 1200\n 8 | 30\n(2 rows)\n",
        "# size,count\n1,1000\n# at night\n1,200\n8,30\n4,0\n",
        "\ufeffsep=;\r\nSIZE;Count\r\n1;1.200\r\n8;30\r\n",
        'Batch sizes, week 3\n,\n,Batch Size,Requests\n,1,"1,200"\n,,\n,8.0,30\n,Total,"1,230"\n',
        "Batch size\nCount\tSize\tNote\n1\u202f200\t1\tbusy\n30\t8\t\n".encode("utf-16"),
        "| batch size | calls |\n|---|---|\n| 1 | 1200 |\n| 8 | 30 |\n",
        "batch size  count\n1           1200\n8           30\n",
    ],
)
def test_a_table_reads_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content).counts == {1: 1200, 8: 30}


@pytest.mark.parametrize("shares", [("0.75", "0.25"), ("75%", "25%"), ("0,750", "0,250"), ("1.500", "0.500")])
def test_shares_stand_for_a_thousand_calls(tmp_path, shares):
    assert read(tmp_path, "size;share\n1;{}\n8;{}".format(*shares)).counts == {1: 750, 8: 250}


@pytest.mark.parametrize(
    "content",
    [
        "4\n1\n\n4\n",
        "Monday's traffic\nbatch_size\n4\n1\n0\n4\n",
        "[4, 1, 4]",
        "endpoint,batch_size\nsum,4\ndetect,1\ndetect,4\nTotal,9\n",
        "batch_size,detection_count\n4,30\n1,2\n4,9\n",
        "batch_size,latency\nimages,ms\n4,3.5\n1,1.1\n4,3.4\n",
        "time,Batch Size,ms\n10:00:01,4,3.5\n10:00:02,1,1.1\n10:00:03,4,3.4\n",
        "[\n  4,\n  1,\n  4\n]\n",
        '[{"batch_size": 4}, {"batch_size": 1}, {"batch_size": 4}]',
        "".join(f"batch={step} preferred_batch_size=32 bs={size}\n" for step, size in enumerate((4, 1, 4))),
        "Batch server up\n10:00 batch_size=\x1b[1m4\n10:01 batch_size=1 avg_batch_size=2.5\nbatch_size=4",
        "".join(json.dumps({"log": json.dumps({"batch_size": size})}) + "\n" for size in (4, 1, 4)),
        "start max_batch_size=32\n12:00 batch 7 batch_size=4\nWARN\n12:01 batch_size=1\nbatch_size=4 ok",
        '{"id": 7, "batch_size": 4}\n{"id": 8, "batch_size": 1}\n{"id": 9, "batch_size": 4}\n',
        "I0 ran batch size 4 in 3 ms\nI0 ran batch size 1 in 1 ms\nI0 ran batch size 4 in 3 ms\n",
        "10:00 batch=4\n10:01 Batch: 1\n10:02 batch=4\n",
    ],
)
def test_a_log_keeps_its_order(tmp_path, content):
    assert read(tmp_path, content).replay(100) == (4, 1, 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no batch sizes"),
        ("size,count\n", "holds no batch sizes"),
        ("size,count\n1,5\n2,many\n", "line 3: the count 'many'"),
        ("size,count\n#N/A,5\n2,5\n", "line 2: the batch size '#N/A'"),
        ("epoch,batch,loss\n1,1,.5\n1,2,.4\n1,3,.3\n2,1,.2\n2,2,.2\n", "number its batches"),
        ("size,count\n1,-5\n", "line 2: the count '-5'"),
        ("size,count\n1,5\n2.5,5\n", "line 3: the batch size '2.5'"),
        ("size,count\n1,5\n5-8,5\n", "line 3: the batch size '5-8'"),
        ("size,count\n2000,5\n", "from 1 to 1024"),
        ("size,count\n1,1,200\n", "line 2 has more columns"),
        ("size,ms\n1,5\n2,7\n", "does not say what its columns are"),
        ("1,4\n1,2\n2,4\n", "does not say what its columns are"),
        ("  80 1\n  15 2\n   5 4\n", "does not say what its columns are"),
        ("time,batch_size,requests\n9:00,8,8\n9:01,1,1\n9:02,1,1\n", "does not say what its columns are"),
        ("size,batch\n640,4\n640,1\n", "has the columns size and batch"),
        *(
            (text, "could mean two things.*1,900")
            for text in ("1,4", "    100 1\n    900 8\n", "2 8\n3 16\n")
        ),
        *(
            (text, "does not say what its columns are")
            for text in (
                "8,30\n1,1200",
                "1 1200\n8   30\n",
                "1: 1200\n8: 30\n",
                "time,latency\n1,12\n2,15\n3,1100\n",
                "request_id,images\n1,4\n2,4\n3,8\n",
                "latency\n4\n1\n4\n",
                "Gr\xf6\xdfe;Anzahl\n1;1200\n8;30\n".encode("cp1252"),
                "[[1, 1200], [8, 30]]",
                '{"traffic": [{"batch_size": 1, "calls": 1200}]}',
            )
        ),
        ("   5000 1\n   7000 8\n", "could mean two things"),
        ("[[100, 1], [900, 8]]", "could mean two things"),
        ('[{"batch_size": 1, "seen": 900}, {"batch_size": 8, "seen": 100}]', "could mean two things"),
        ("batch_size=1 calls=900\nbatch_size=8 calls=100\n", "a count for each size"),
        ("batch_size=1 calls=9\nbatch_size=8 calls=1\nbatch_size=1 calls=7\n", "a count for each size"),
        ("batch size 1: 900 requests\nbatch size 8: 100 requests\n", "a count for each size"),
        ("      9 bs=1\n      2 bs=8\n      7 bs=1\n", "a count for each size"),
        ("batch_size=1: 900\nbatch_size=8: 100\n", "a count for each size"),
        ("- bs: 1\n  calls: 9\n- bs: 8\n  calls: 1\n- bs: 1\n  calls: 7\n", "a count for each size"),
        ('n{pod="a",bs="1"} 9\nn{pod="b",bs="1"} 8\n', "a count for each size"),
        ('[{"bs": 1, "stats": {"count": 9}}, {"bs": 8, "stats": {"count": 1}}]', "could mean two things"),
        ("calls,images\n3,8\n5,16\n", "could mean two things"),
        pytest.param("[" * 100_000, "cannot be read", id="nested"),
        ('infer_total{batch_size="1"} 900\n', "a count for each size"),
        ("".join(f"batch={step} size=4\n" for step in range(9)), "number its batches"),
        (b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x00", "UTF-8 text or CSV"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, content, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, content)


def test_a_replay_is_whole_or_in_proportion_and_always_the_same():
    assert Counter(Traffic("", {1: 90, 8: 3}).replay(100)) == {1: 90, 8: 3}
    large = Traffic("", {1: 9 * 10**9, 8: 10**9})
    assert Counter(large.replay(100)) == {1: 90, 8: 10}
    assert large.replay(100) == large.replay(100) != tuple(sorted(large.replay(100)))
    assert Traffic.of_log("", [1] * 5000 + [8] * 5000).replay(100) == (1,) * 50 + (8,) * 50
