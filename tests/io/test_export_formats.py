"""Samples in the export formats of other products, generated here from their documented layouts."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from tables import TAGS, read_source, simulate_plant, write_repaired

from itnet.io import read_table

PLANT = simulate_plant(72, "h", "2023-03-13 01:00")
ROWS = list(PLANT.itertuples())
READINGS = [(index, tag, time, value) for index, tag in enumerate(TAGS) for time, value in PLANT[tag].items()]


def format_hour_ending(time, pattern):
    """Format midnight as hour 24 of the previous day; {} in `pattern` is the hour."""
    start = time - pd.Timedelta(hours=1)
    return start.strftime(pattern).format(start.hour + 1)


# Format -> (lines, the sensors' names).
EXPORTS = {
    "PI Web API": (
        ["Name,Timestamp,Value,UnitsAbbreviation,Good,Questionable,Substituted"]
        + [f"{tag},{time:%Y-%m-%dT%H:%M:%SZ},{value},degC,True,False,False" for _, tag, time, value in READINGS],
        TAGS,
    ),
    "Ignition": (
        ["tagid,intvalue,floatvalue,stringvalue,datevalue,dataintegrity,t_stamp"]
        + [f"{index + 4},NULL,{value},NULL,NULL,192,{time.value // 10**6}" for index, _, time, value in READINGS]
        + [f"9,NULL,NULL,auto,NULL,192,{time.value // 10**6}" for time in PLANT.index[:3]],
        ["4", "5", "6"],
    ),
    "InfluxDB": (
        [
            "#group,false,false,true,true,false,false,true,true",
            "#datatype,string,long,dateTime:RFC3339,dateTime:RFC3339,dateTime:RFC3339,double,string,string",
            "#default,_result,,,,,,,",
            ",result,table,_start,_stop,_time,_value,_field,_measurement",
        ]
        + [
            f",,{index},2023-03-01T00:00:00Z,2023-04-01T00:00:00Z,{time:%Y-%m-%dT%H:%M:%SZ},{value},{tag},boiler"
            for index, tag, time, value in READINGS
        ],
        TAGS,
    ),
    "Home Assistant": (
        ["entity_id,state,last_changed"]
        + [f"switch.pump,{('on', 'off')[time.hour % 2]},{time:%Y-%m-%dT%H:17:03.250Z}" for time in PLANT.index]
        + [f"sensor.{tag},{value},{time:%Y-%m-%dT%H:%M}:0{index}.120Z" for index, tag, time, value in READINGS],
        [f"sensor.{tag}" for tag in TAGS],
    ),
    "WinCC": (
        ['"VarName";"TimeString";"VarValue";"Validity";"Time_ms"']
        + [
            f'"{tag}";"{time:%d.%m.%Y %H:%M:%S}";{str(value).replace(".", ",")};1;'
            f"{time.value // 86_400_000 + 25_569 * 10**6},5"
            for _, tag, time, value in READINGS
        ],
        TAGS,
    ),
    "EPW": (
        [
            "LOCATION,Example,-,NOR,none,999999,59.9,10.7,1.0,17.0",
            "DESIGN CONDITIONS,0",
            "TYPICAL/EXTREME PERIODS,0",
            "GROUND TEMPERATURES,1,.5,,,," + ",".join(["4.5"] * 12),
            "HOLIDAYS/DAYLIGHT SAVINGS,No,0,0,0",
            "COMMENTS 1,simulated",
            "COMMENTS 2,",
            "DATA PERIODS,1,1,Data,Sunday, 1/ 1,12/31",
        ]
        + [f"{format_hour_ending(time, '%Y,%m,%d,{}')},60,?9?9E0,{a},{b},{c},999999,9999" for time, a, b, c in ROWS],
        ["dry_bulb", "dew_point", "relative_humidity"],
    ),
    "TMY3": (
        [
            '700000,"EXAMPLE FIELD",WA,-8.0,46.2,-119.1,136',
            "Date (MM/DD/YYYY),Time (HH:MM),GHI (W/m^2),GHI source,Dry-bulb (C),Dry-bulb source,Dew-point (C),Alb",
        ]
        + [
            f"{format_hour_ending(time, '%m/%d/%Y,{:02}:00')},{a},{time.hour % 2 + 1},{b},A,{c},-9900"
            for time, a, b, c in ROWS
        ],
        ["GHI (W/m^2)", "Dry-bulb (C)", "Dew-point (C)"],
    ),
    "EnergyPlus": (
        ["Date/Time,A:Temperature [C](Hourly),B:Temperature [C](Hourly),C:Temperature [C](Hourly) "]
        + [f"{format_hour_ending(time, ' %m/%d  {:02}:00:00')},{a},{b},{c}" for time, a, b, c in ROWS],
        [f"{zone}:Temperature [C](Hourly)" for zone in "ABC"],
    ),
    "KNMI": (
        ["# SOURCE: simulated", "# DD = direction (360=north, 90=east, 180=south, 270=west, 0=calm)", "#"]
        + ["# STN,YYYYMMDD,   HH,   DD,    T, T10N,    M", "#"]
        + [f"  260,{format_hour_ending(time, '%Y%m%d,{:5}')},{a:6},{b:6},     ,{c:6}" for time, a, b, c in ROWS],
        ["DD", "T", "M"],
    ),
    "DWD": (
        ["STATIONS_ID;MESS_DATUM;QN_9;TT_TU;RF_TU;TD;eor"]
        + [f"         44;{time:%Y%m%d%H};    3;{a:7};{b:7};{c:7};eor" for time, a, b, c in ROWS],
        ["TT_TU", "RF_TU", "TD"],
    ),
    "USGS": (
        ["# Simulated data", "#", "agency_cd\tsite_no\tdatetime\ttz_cd\t1_00060\t1_00060_cd\t2_00065\t3_00010"]
        + ["5s\t15s\t20d\t6s\t14n\t10s\t14n\t14n"]
        + [f"USGS\t01234500\t{time:%Y-%m-%d %H:%M}\tEST\t{a}\tP\t{b}\t{c}" for time, a, b, c in ROWS],
        ["1_00060", "2_00065", "3_00010"],
    ),
    "AmeriFlux": (
        ["# Site: XX-Sim,,,,,", "# Version: 1-1,,,,,", "TIMESTAMP_START,TIMESTAMP_END,TA,TS,FC,CH4"]
        + [f"{time:%Y%m%d%H%M},{time + pd.Timedelta(hours=1):%Y%m%d%H%M},{a},{b},{c},-9999" for time, a, b, c in ROWS],
        ["TA", "TS", "FC"],
    ),
}


@pytest.mark.parametrize("product", EXPORTS)
def test_export_is_read_and_written_back(tmp_path, product):
    lines, names = EXPORTS[product]
    table = read_source(tmp_path, "\n".join(lines) + "\n", year=2023)
    assert table.names == names
    assert_array_equal(table.values, PLANT)
    assert_array_equal(table.times.local, PLANT.index)
    mask = np.eye(*PLANT.shape, dtype=bool)
    output_path = write_repaired(tmp_path / "out.csv", table, mask)
    assert_array_equal(read_table(output_path).values, PLANT.mask(mask, 5.25))
    output_lines = output_path.read_text().splitlines()
    assert len(output_lines) == len(lines)
    assert (
        sum("5.25" in line.replace(",", ".") for line in {*output_lines} - {line.replace('"', "") for line in lines})
        == 3
    )
