"""The English that the query head is trained on. A language model wrote all of it.

A rule has alternatives between bars. [a/b] is either a or b, and {name} is another rule, or one of these slots:

    {C} {F}   a column of amounts, and another      {N} {Ns}  what the rows are, such as "order" and "orders"
    {A}       any column                            {X} {Y}   a row, and another
    {D}       a column of dates                     {G} {E}   a column of categories, and one of numbers
    {g=} {h=} two values of G                       {v>} {t<} a value of E, and a date, each with its relation
    {gs=}     a value of G in the plural            {no}      "no", for a value of 0 in E
    {U}       a column that holds no amounts        {Us}      such a column in the plural
    {C:sold}  that word, or a phrase of the rule of that name; C is then a column whose title is related to it

A rule whose name ends in + or - is used when the question asks upwards, or downwards.
An alternative that starts with * is held out: it is used for scoring, and never for training.
"""

# Each kind of question: its weight, its operation, the slot that is shown, and any other that is ranked.
KINDS = {
    "lookup": (10, "lookup", "A"),
    "lookup_label": (3, "lookup", "U"),
    "lookup_amount": (7, "lookup", "C"),
    "lookup_date": (2, "lookup", "D"),
    "lookup_row": (3, "lookup", "N"),
    "count_all": (5, "count", ""),
    "count": (13, "count", ""),
    "distinct": (3, "distinct", "U"),
    "sum": (15, "sum", "C"),
    "mean": (10, "mean", "C"),
    "extreme": (9, "extreme", "C"),
    "extreme_row": (12, "extreme", "N C"),
    "extreme_cell": (2, "extreme", "A C"),
    "extreme_when": (2, "extreme", "D C"),
    "date": (3, "extreme", "D"),
    "date_row": (4, "extreme", "N D"),
    "date_cell": (2, "extreme", "A D"),
    "comparison": (7, "extreme", "X C"),
    "date_comparison": (2, "extreme", "X D"),
    "difference": (3, "difference", "C"),
    "change": (1, "difference", "F C"),
    "other": (15, "other", ""),
}

RULES = {
    "lookup": """
        {what} {A} [of/for/of/for/on/in/at] {X} | {what} {A} [of/for] {X} | {X} {A} | {X}'s {A} | {A} {X} | {X}: {A}
        | How [was/is/did/does] {X} [get//] {A} | [What/Which] {A} [goes with/is listed for/do we have for] {X}
        | [What is/What's/What was/What were/What are/Give me/Tell me/Show/] {X}'s {A} | {A} [of/for/on/in] {X}
        | [What/Which] {A} [does/did/is/was] {X} [have/get/{verb}/{verb} {to}/{to}/{verbed} {to}/]
        | [In/To/From/For/Under/On] [what/which] {A} [is/was/does/did] {X} [{verb}/{verbed}/]
        | [For/In] {X}, {what} {A} | {X} [has/had/is in/{verbed}] [what/which] {A} | {what} {A} {if}
        | [What/Which] {A} {verbed} {X} | [Who/What] [is/was] [the/] {A} [of/for/in] {X} | Who {A} [in/for//] {X}
        | What [kind/type/sort] of {A} is {X} | {what} {A} {verbed} [for/by/in/to] {X} | How is {X} {A}
        | {A:When} [was/did/is] {X} [{verb}/{verbed}] | *Do you know what {X} has for {A}
        | *Under {A}, what is listed for {X} | *Remind me, {X} - {A} | *Pull up whatever {A} we hold on {X}""",
    "lookup_label": """
        {U:Where} [is/was/does/did] {X} [{verb}/{verbed}/from/located/based/] | {U:Where} did we {verb} {X}
        | {U:Where} [is/was/does/did] {X} [{verb}/{verbed}/] | {U:Who} [{verbed}/{verb}] [in/for//] {X}
        | Who {U} [in/for//] {X} | {U:Who} {verbed} {X} | Who [is/was] [{X}'s {U}/the {U} of {X}/the {U} for {X}]
        | *{X} is {verbed} {U:where} | *Whereabouts would I find {X}, which {U}""",
    "lookup_amount": """
        How [much/many] {C} [does/did/do/has] {X} [have/get/{verb}/{verbed}] | How much [does/did/do] {X} {C}
        | How [much/many] {C} [are there/were there/are/is/was/do we have/were {verbed}/] [in/for/at/on/of] {X}
        | How [much/big/large/high/old/long/tall/heavy] [is/was/are/were] {X}['s {C}/ {C}] | How {C} is {X}
        | What [does/did/is] {X} {C} | How [much/many] [{unit}/] [is/are/was/were] {X} {C} | {C} [in/for/of] {X}
        | How [many/much] [{unit}/{Ns}/] [of/] {X} [are/is/do we have/were] [in/on/] {C}
        | {what} {C} [of/for/in] {X} | How many {unit} did {C} [get/{verb}] in {X}
        | How many {C} [live in/work in/{verb} {to}/{verb}] {X} | {C} [for/in] {g=}
        | [What is/] the number of {C} [in/for/of] {X} | {what} {C} of {g=} | How much [was/is] the {C} [for/on] {X}
        | {g=} {C} [in/on/for] {X} | [What is/What was/] [the/] {g=} {C} [in/on/for/at] {X}
        | {X} {C} | {g=} {C} [in/on/for] {X} | {what} {C} [for/of/in] {g=} [in/on/for] {X} | How much [is/was/are] {X}
        | [What/How much] [does/did] [the {N}/it/we/they] {C} [at//] [in/on/for] {X} | {X}'s {C} [in {t=}/]
        | How many {Ns} {verbed} [the/] {C} [in/on/at] {X} | How much {C} [went to/came from/was {verbed} for] {X}
        | How {C:big} is {X} | How {C:old} is {X} | How [{C:long}/{C:tall}/{C:fast}/{C:heavy}] [is/was] {X}
        | [How much/What] [does/did] {X} [{C:cost}/{C:earn}/{C:make}/{C:spend}/{C:weigh}]
        | *I wonder how many {C} go with {X} | *{X} comes in at what for {C} | *Where does {X} stand on {C}""",
    "lookup_date": """
        When [was/did/is/does/were] {X} [{D}/{D}/{verb}/{verbed}] | When [was/is] [the {D} of {X}/{X}'s {D}]
        | [On/In/] [what/which] [date/day/year] [was/did] {X} {D} | When did we {D} {X}
        | When [did/does] {X} {D} | [What/Which] [date/year] [is/was] {X} [from/{verbed}]
        | Since when is {X} {D}
        | *{X} was {D} when | *How far back was {X} {D}""",
    "lookup_row": """
        {which} [has/had/is/was/{verbed}] [the/a/] {E} [of/] {v=} | {which} {that} | {which} [is/was/{verbed}] {if}
        | {what} {N} {if} | {which} [is/was] {E} {v=}
        | *Name the one {N} {if} | *I'm after the {N} whose {E} reads {v=}""",
    "count_all": """
        How many {Ns} [are there/were there/do we have/did we {verb}/are {verbed}/are being {verbed}/{verbed}/]
          {all} {here}
        | How many {Ns} [does/do] [this/it/the table/the data/the file/the company/we]
          [have/cover/list/contain/{verb}]
        | [What is the/What's the/Give me the//] [total/] [number/count/no./#] of {Ns} {all} {here}
        | How many {Ns} {all} {here} | [Total/] [{N}/row/record/head] count | Count [the/all/all the/] {Ns} {here}
        | How many {Ns} | Total number of {Ns} | How many {Ns} are {here} | How many {Ns} [of data/are shown/in all]
        | [What is the/] [total/] headcount
        | How [long/big] is [the/this] [table/list]
        | *The table has how many {Ns} | *Tell me the {N} count {all}
        | *What size is this sample of {Ns} | *Tally the {Ns}""",
    "count": """
        How many {Ns} {that} | How many {Ns} {that} {all} | How many {Ns} [are there/were there/do we have/] {ifs}
        | How many {Ns} [are/were/{verb}/{verbed}/were {verbed}/did we {verb}] {ifs} | How many [of them/] {that}
        | [What is the/What's the//] [total/] [number/count/no./#] of {Ns} [{ifs}/{ifs}/{verbed} {ifs}/that {that}]
        | How many [{g=} {Ns}/{gs=}] [are there/do we have/are {verbed}/are/] [{here}/{here}/{if}]
        | Count [the/] {Ns} {ifs} | [Number/Count] of [{g=} {Ns}/{gs=}] [{if}/]
        | How many {Ns} [did/does/has] {g=} [have/{verb}/{verbed}/{G}] [{if}//]
        | How [often/many times] [is/was/did/does] [{g=} {verb}/{g=} {G}/{E} {verb} {over}/the {G} {g=}]
        | {g=} {N} count | How many of [the/our/these] {Ns} {that} | {if}, how many {Ns} [are there/{that}]
        | {N} count {if} | [Headcount/Total {Ns}] {if} | How many [{g=} {Ns}/{gs=}] {that}
        | [On/In/For/At] how many {Ns} [did/was/is/does/were] [the/] {E} [{over}/{verb} {over}/{crosses}]
        | How many {Ns} [{verb}/have/had/{verbed}/with] {no} {E} | How many {Ns} [have/had/has] {E} {crosses}
        | How many {gs=} | How many {Ns} {D} {dated} | How many [are/were] {G} [by/in/to/as] {g=}
        | How many {Ns} {E} {over} | How many {Ns} [does/did] {g=} {G} | How many {Ns} {that} and {that}
        | How many {g=} {Ns} [are there/were {verbed}/did we {verb}/] | How many [of them/of the {Ns}/] are {g=}
        | How many [people/staff/of them/employees] [work/are/{verb}] {to} [{g=}/the {g=} {G}]
        | *{g=} has how many {Ns} | *I need a count of all {Ns} which {that}
        | *Tally of {Ns} {if} | *{Ns} {if} - how many are we talking about""",
    "distinct": """
        How many [different/distinct/unique/separate//] {Us} [are there/do we have/are {verbed}/appear/]
          [{here}/{if}]
        | [Number/Count] of [different/distinct/unique/] {Us} [{here}/{if}] | How many {Us} {that}
        | How many [different/] {Us} [does/do/did] [this/we/the data] [cover/have/{verb}/{verb} {to}]
        | *Count the distinct {Us} | *How many separate kinds of {Us} turn up""",
    "sum": """
        {what} {total} {C} {scope} | {total} {C} {scope} | {total} {C} {ifs}
        | {C} [total/sum/in total/altogether] {scope} | {what} {total} {g=} {C} [{if}//]
        | [Add up/Sum/Sum up/Total up/Add together] [the/all/all the/] {C} {scope}
        | How [much/many] {C} [are there/is there/do we have/did we {verb}/were {verbed}/was {verbed}/] {scope}
          {together}
        | How [much/many] {C} [are there/do we have/did we {verb}/were {verbed}/was {verbed}] [{if}/] | {C} in {t=}
        | How [much/many] {C} [did/do/does/has] [{g=}/{g=} {Ns}/the {Ns}/{X} and {Y}] [have/{verb}] [{if}/]
          {together}
        | How [much/many] {C} [did/do/does/has] {g=} [have/{verb}] [{if}//]
        | What do [all/] the {C} [add up/come/sum] to
        | How [much/many] [{unit}/{Ns}/] [did/do/does] [we/they/{g=}/the {Ns}] {C} {scope} [{together}/]
        | How [much/many] [{unit}/{Ns}] [was/were/are/do we have] [in/] {C} {scope} {together}
        | {total} {unit} [for/of] {C} | {what} {total} {C} [of/for] {X} and {Y}
        | {what} {C} [of/for] [{X} and {Y}/all {Ns}/{g=}] {together} | [What is/What are/] {g=}'s {total} {C}
        | {what} [total/sum] {scope} | {if}, {what} {total} {C}
        | How many {unit} did {C} [get/{verb}] [{together}/{together} {if}] | {what} {total} {C} {verbed} {scope}
        | How many {gs=} [did we/were/did they/have been/are in] {C} [{together}/{if}/]
        | What did we {C} [from/on/in] {g=} | {total} {unit} [of/for] {C} | How much {C} [{verb}/{verbed}] {if}
        | {total} {C} | {total} {g=} {C} | [All/Overall/Entire] {C} {whole} | {C} {whole} {together}
        | How many {Ns} [are/were/got] {C} [{whole}/{together}/{together} {if}] | How many {C} {verb} [in/at] {Ns} {if}
        | [What/How much] [would/does/did/will] it {C} to {verb} [all of them/everything/them all/every {N}/all {Ns}]
        | What [do/does/did] [the/all the/{g=}] {C} [add up to/come to/amount to/total] {scope}
        | How many {C} {verbed} {scope} {together} | How [much/many] {C} [are there/is there/] {across}
        | How much [did/do] [these/the/all/all the] {Ns} {C} [{together}/] | Sum of {C}, {whole}
        | How much [goes/went/is {verbed}/was {verbed}] {to} {g=} [{together}/] | {total} {C} {dated} | {C} {across}
        | How many {gs=} [did we {C:sell}/were {C:sold}/were {C:ordered}/have we {C:sold}] [{together}/{if}//]
        | How many [{gs=}/{gs=}/units] [did we/did they/have we] [{C:bought}/{C:buy}] [{together}/{if}//]
        | How many {C:people} [are there/live/{verb}] in {Ns} [{if}/that {that}]
        | [What/How much] did [we/they/the {N}] {verb} [in/on/from] {C} {scope} | {total} {C} {scope}
        | [What/How much] [did/do/have] we [{C:make}/{C:spend}/{C:spent}/{C:pay}/{C:earn}] [on/from/with] {g=}
        | *Taken together, what {C} do the {Ns} {if} reach | *In total, what does the {C} come to
        | *Tot up {C} {scope} | *All in, how much {C} are we looking at {scope} | *{C}, everything lumped together""",
    "mean": """
        {what} {average} {C} {scope} | {average} {C} {scope} | {average} {C} {ifs} | {C} {average} {scope}
        | {what} {average} {C} [per/for a/of a/for each] {N} [{if}//] | {average} {g=} {C}
        | {what} {average} {g=} {C}
        | On average, how [much/many] [{C} do/{C} does/{C} did] [{g=}/a {N}/the {Ns}/we] [have/{verb}] [per {N}/{if}/]
        | On average, [how much/what] [do/does/did] [{g=}/a {N}/{Ns} {if}/{g=} {Ns}] {C} [per {N}//]
        | [How much/What] [do/does/did] [{g=}/a {N}/the {Ns}/{Ns} {if}/{gs=}] {C} on average
        | {if}, {what} {average} {C}
        | How [much/many] {C} [are there/is there/were {verbed}/] [per {N}/] {scope} on average
        | {C} {scope} on average | {average} [number of/] {unit} [{C} {verbed}/for {C}] [per {N}/]
        | [What is/What was/] {g=}'s {average} {C} | {what} {average} {N} {C} {scope}
        | How {C} [is/are] [the average {N}/the {Ns} on average] | {what} {average} {scope}
        | What [does/did] the average {N} [{if}/] {C} | {what} {average} {C} {verbed} {scope}
        | {average} {C} | {average} {C} [per {N}/of a {N}/a {N}] | {average} {C} {dated} | {what} {C} {scope} on average
        | How [much/many] {C} [does/did/do] [a/each/the average/a typical] {N} [have/{verb}] [on average/typically]
        | How much [does/did] [a typical/the average] {N} {C} | What [does/did/do] [{Ns}/{g=}/we] average [in/for/] {C}
        | [What/How much] [has/have] [{C}/{g=} {C}] averaged {scope} | {average} {N} [{C}/{C:size}] {scope}
        | *What does {C} average out to {scope} | *Across the {Ns}, what is the mean of {C}
        | *What's normal for {C} {scope} | *Averaging {scope}, where does {C} land""",
    "extreme": """
        {what} {most} {C} {scope} | {most} {C} {scope} | {most} {C}
        | {what} {most} {C} [{verbed}/ever/ever {verbed}/on record]
        | {what} {most} {C} [of any {N}/any {N} has/a {N} {verbed}/we {verbed}/in a single {N}/in any {N}]
        | How {far} [did/does] [the/] {C} [get/go/reach/{verb}] {scope} | [What is/What was/] {g=}'s {most} {C}
        | How [much/big/large] [is/was] the {most} {C} {scope} | {C} [{most}/at its {most}] {scope}
        | {if}, {what} {most} {C} | {what} {most} [{g=}/{N}/single] {C} | {what} {C} of the {Cest} {N}
        | How much [is/was/does] the {Cest} {N} [{C}/] | {what} {most} [anyone/we/a {N}/any {N}] {C}
        | {what} {most} [value/figure/number/amount] [of/in/for] {C}
        | {most} {C} {verbed} | {what} {most} {C} | {what} {most} [that/] [the/] {C} [has been/ever was/got/has reached]
        | [Size/Value/Amount/Level] of the {most} {C}
        | How [many/much] {unit} [is/was] the {most} {C}
        | {what} {most} {C} [figure/value/number/reading] [for/in/of/by] [any/a/a single/one] {N}
        | {most} {N} {C} | {what} {most} {C} [we/they] [{verb}/{verbed}]
        | {most} [we/anyone] {C} [on/in/for] [one/a] {N}
        | *{C}: what is the {most} value {here} | *At its very {most}, what does {C} hit""",
    "extreme_row": """
        {which} [has/had/got/{verbed}/with] [the/the/] {most} {C} {scope}
        | {which} [has/had/{verbed}] the {most} {C} | {which} [is/was] [the/] {Cest} {scope}
        | {which} {C} [the/] {most} {scope} | {which} {if} [has/had] the {most} {C}
        | [{what}/Name the/] {N} [with/that has/having] [the/] {most} {C} {scope}
        | [{what}/Who is the/Which is the/] {Cest} {N} {scope}
        | [In/For/At/On] [which/what] {N} [is/was/did/were] [the/] {C} [the/{verb} the/] {most}
        | Whose {C} is [the/] {most} | [In/For/At] [which/what] {N} did {C} [get/{verb}] the {most} {unit}
        | Who [is/was] [the/our] {Cest} {scope} | {which} [is/was/ranks/comes] {most} [in/by/for/on] {C}
        | [{what}/{what}/Which is the/] {most} {N} [by/in terms of] {C} {scope} | {what} {Cest} {N}
        | {most} {N} by {C} {scope} | Who has the {most} {C} {scope}
        | [Which/What] {g=} {N} [has the {most} {C}/is {Cest}] | [{what}/] {Cest} [{g=} {N}/{g=}]
        | Who {C} [the/] {most} {scope} | Where [is/was] [the/] {C} [the/] {most} | {if}, {which} has the {most} {C}
        | {which} {verb} the {most} {C}
        | [Which/What] {N} [do/did] we [have/{verb}] the {most} [{C} of/of in {C}/{C} for/{C} {to}]
        | {which} {peaks} in {C}
        | [{which} is the/{what}/Who is the/] {Cest} [{N}/{N}/] {scope} | {which} is {Cest} | {Cest} {N} | {Cest} {N}
        | {which} [is/was] the {Cest} [one/{N}/] | {N} with the {most} {C} | {which} [has/had] the {most} {C}
        | {most} {N} [for/in/on] {C} | {which} {C} [us/them/{Ns}/] the {most} [{unit}/] | {which} {C} {most}
        | Where [is/was/did] {C} [{verb}/] [the/] {most} {scope} | [Which/What] {N}'s {C} [is/was] [the/] {most}
        | {which} [does/did/performed/scored] {most} [on/in/at/for] {C} | {which} is the {most} {C} {scope}
        | *Of them all, who comes out {most} on {C} | *The {most} {C} belongs to which {N}
        | *The {Cest} {N} is which | *Going by {C}, pick out the {most} {N}""",
    "extreme_cell": """
        [{what}/] {A} of the [{Cest} {N}/{N} with the {most} {C}] {scope}
        | [What/Which] {A} is the {Cest} {N} [{to}/] | [What/Which] {A} [has/had] the {most} {C} {scope}
        | *The {N} with the {most} {C} has what {A} | *Take the {most} {C}: what {A} is that""",
    "extreme_when": """
        When [was/were/did] [the/] {C} [at its/the/{verb} the/] {most} {scope} | When was the {most} {C} {scope}
        | [When/In which {D}/What {D}] did [{g=}//] {C} [{unit}/] {peaks}
        | [What/Which] [day/date/month/year] [had/saw/has] the {most} {C} {scope} | {most} [day/month/year] for {C}
        | When [was/were] [{C}/it/the {N}] [at its/] {Cest}
        | *{C} was {most} when | *At what point did {C} run {most}""",
    "date": """
        [{what}/] {latest} {D} [{scope}/{here}] | When [was/is/did] the {latest} {N} [{D}/{D}/{verbed}/] {scope}
        | When [was/is] the {latest} {D} {scope} | [{what}/] [{D}/date] of the {latest} {N} {scope}
        | {what} {latest} date {here} | When did [we/{g=}] {latest} [{D}/{verb}] | When was {g=}'s {latest} {N}
        | {what} {latest} {N} {D} | When does the [data/table/series] {ends}
        | [{what}/] {latest} [date/day/year/month] [{here}/on record/with data/we have {unit} for/a {N} was {D}]
        | [What/Which] [year/date/month] does [the data/this/the table/it] {ends} [in/on/] | {latest} {D}
        | When was the {latest} [time/] [a {N}/someone/anyone/one] [was/] {D}
        | *On what {D} was the {latest} {N} | *Going by {D}, what's the {latest} we have""",
    "date_row": """
        {which} [{D}/was {D}/{verbed}/was {verbed}/is] [the//] {latest} {scope}
        | {which} has the {latest} {D} {scope}
        | [{what}/Who is the/Who was the/Who is our/] {latest} {N} [{scope}/{D}/to {D}]
        | Who [{D}/was {D}] {latest} {scope} | [Who is/Who was] the {latest} [{D}/to {D}/to be {D}]
        | [{what}/] {N} with the {latest} {D} | {latest} {D} {N} | [Which/What] {g=} {N} [was/] {D} {latest}
        | {which} has been [{verbed}/{verbed} here/here/with us/around] the {standing}
        | {which} [is/was] the {latest} [{N}/one/] [to {D}/] | [Which/What] {N}'s {D} [is/was] [the/] {latest}
        | {which} {D} {latest} | {which} [made/had/has/got] the {latest} {Ns} | {which} [is/was] {D} the {latest}
        | *Name the {N} that was {D} {latest} | *By {D}, who comes {latest}""",
    "date_cell": """
        [{what}/] {A} [of/for/on] the {latest} {N} {scope} | {what} {A} in the {latest} {D}
        | [{what}/] {latest} [{A}/{A}/figure for {A}/value of {A}/{A} figure/recorded {A}] [{if}//]
        | [In/To/For/] [which/what] {A} [did/was/is/has/had] the {latest} {N} [{D}/{verb}/]
        | {what} {latest} [reading/value/figure/number/level] of {A}
        | [{what}/] {latest} {A} [{unit}/] | [{what}/] {latest} {unit} [for/of/on] {A}
        | *The {latest} {N} has what {A}""",
    "comparison": """
        {which} [has/had/got/{verbed}] [the/a/] {more} {C}, {X} or {Y} | {which} [is/was] {Cer}, {X} or {Y}
        | [Between/Of/Out of] {X} and {Y}, [whose {C} is {more}/{which} has {more} {C}/{which} is {Cer}]
        | [Does/Did] {X} or {Y} [have/{verb}] [a/the/] {more} {C} | [Is/Was] {X} or {Y} {Cer}
        | [{Cer}/{more} {C}]: {X} or {Y} | [Is/Was/Were] [the/] {C} {more} [in/for] {X} or [in/for/] {Y}
        | {X} [or/vs/versus] {Y}: [{which} has/] {more} {C} | {which} {C} {more}, {X} or {Y}
        | [Does/Did] {X} or {Y} {C} {more} | {which} has the {most} {C}, {X} or {Y}
        | {X} [or/vs] {Y}, {which} [is {Cer}/{C} {more}] | {which} of {X} and {Y} has [the/] {more} {C}
        | {which} [is/was] {Cer}, {X} or {Y} | {which} [did/does/scored/ranks] {more} [on/in/for] {C}, {X} or {Y}
        | {X} [or/vs] {Y}, {which} [has/had] [the/] {more} {C} | {which} {C} {more}, {X} or {Y}
        | [Is/Was/Were] [the/] {C} {more} [in/on/at/for] {X} or [on/in//] {Y} | {which} {verbed} {Cer}, {X} or {Y}
        | [Does/Did] {X} or {Y} {verb} {more} {C} | {which} [has/had] {more} {Ns} {C}, {X} or {Y}
        | *Of {X} and {Y}, name the {Cer} one | *Who comes out {more} on {C}: {X} or {Y}
        | *Looking at {X} and {Y}, tell me the one with {more} {C}""",
    "date_comparison": """
        {which} [{D}/was {D}/came/is] [{later}/{latest}], {X} or {Y} | [Did/Was] {X} or {Y} {D} [{later}/{latest}]
        | {which} {D} [{later}/{latest}], {X} or {Y} | {X} [or/vs] {Y}, {which} [{D}/is/was {D}] {later}
        | {which} has been [around/here/{verbed}] {tenure}, {X} or {Y}
        | *Of {X} and {Y}, who was {D} {later}""",
    "difference": """
        [{what}/] [difference/gap] [in/of] {C} between {X} and {Y} [{if}///]
        | [{what}/] {C} [difference/gap] between {X} and {Y}
        | How [many/much] [more/fewer/less] {C} [does/did/has] {X} [have/{verb}] [than/compared to] {Y}
        | How much [more/less] [does/did] {X} {C} than {Y}
        | How much [{more}/{Cer}] is {X}['s {C}/ {C}] than {Y}['s/] | How much {Cer} is {X} than {Y}
        | [By how/How] much did [the/] {C} [change/grow/rise/fall/drop/increase] from {X} to {Y}
        | How [many/much] [more/fewer/{more}] {C} [are there/were there/was/is] in {X} than [in/] {Y}
        | {X} minus {Y} {C}
        | [{what}/] [difference/gap] between [{X}'s and {Y}'s {C}/the {C} of {X} and {Y}/{X} and {Y} in {C}]
        | [{what}/] [change/increase/drop] in {C} [from {X} to/between {X} and] {Y}
        | How far apart are {X} and {Y} [in/on] {C}
        | How much [{more}] [is/was] [the/] {C} [in/of/for] {X} than [in/] {Y}
        | By how much does {X}'s {C} exceed {Y}'s
        | *{X} and {Y} differ by how many {C} | *Between {X} and {Y}, how big is the {C} difference""",
    "change": """
        [{what}/] [difference/gap] between [the/] {C} and {F} [for/in/of] {X}
        | How [many/much] more {C} than {F} [in/for] {X} | How much did {X} [change/grow/rise/fall] from {C} to {F}
        | How many more {unit} did {C} {verb} than {F} in {X}
        | *For {X}, how far apart are {C} and {F}""",
    "other": """
        [List/List all/List the/Show all/Show me all the/Name all the/Give me all/Give me a list of/Find all] {Ns}
          [{ifs}/that {that}/]
        | [Which/What] {Ns} {that} | [What/Who] are [the/all the] [{Ns}/{Us}] [{if}/]
        | [Which/What] {Us} [are there/{that}] | [Is/Was] {X} [{Cer} than {Y}/{if}/{g=}/the {Cest}/{verbed}/a {N}]
        | [Does/Did/Has] {X} [have/{verb}] [{more} {C} than {Y}/{E} {over}/{A}/any {C}]
        | [Is/Was] [{X}'s {E} {over}/the {C} of {X} {more} than {Y}/{C} {verbed}]
        | [Does/Did] {X} {C} {more} than {Y}
        | [Are there/Is there/Were there/Do we have/Do/Did/Does] [any/a/all] {Ns} [{if}/{that}]
        | [Did/Has/Is] {C} [{verb}/{verbed}] {scope} | [{what}/] {statistic} {C} {scope}
        | [{what}/] {statistic} {C} {scope} | [{what}/] {C} {statistic} {scope}
        | [What/What is the/] [percentage/percent/share/fraction/proportion/%] of [the/total/all/]
          [{Ns} {that}/{C} {if}/{C} is {g=}]
        | [{what}/] {C} {derived} [of/for/in] {X} | [{total}/{average}/{most}] {C} {derived}
        | [{what}/] [ratio of {C} to {F}/correlation between {C} and {F}/{C} divided by {F}/{C} per {F}]
        | [{what}/What are the/Show the/List the/] [top/bottom/first/last/{most}] {few} {Ns} [by {C}/{if}/]
        | [Which/The] {few} {Ns} have the {most} {C} | [{which} has the/{what}/] {second} {most} {C}
        | [{which} is the/{what}/] {second} [{Cest}/{latest}] {N}
        | [{total}/{average}] {C} of the [top/{most}] {few}
        | [{what}/Show/] [{total}/{average}/{most}/] {C} [by/per/for each/in each/for every/broken down by] {G}
        | [{total}/{average}/] {C} [by/for each/in each/broken down by] [month/year/quarter]
        | [How many {Ns}/Number of {Ns}/Count {Ns}] [by/per/in each/for each/does each] {G}
        | [Break down/Group/Split] [{C}/{Ns}] by {G}
        | Which {G} [has/had/{verbed}] the [most/most/fewest] {Ns}
        | [Which/What] {G} [has/had/{verbed}] the {most}
          [{total} {C}/{average} {C}/{Ns}/number of {Ns}/{C} {together}/{C} on average]
        | [{what}/Which is the/] [most common/most frequent/least common/most popular/rarest] {G}
        | Which {G} [appears/occurs/{verbed}] most often
        | [Sort/Rank/Order/Plot/Chart/Graph/Compare/Summarize/Describe/Analyze] [the/]
          [{Ns} by {C}/{C}/{C} over time/{X} and {Y}/data/table]
        | [{what}/Show the/Is there a/] [trend/pattern/distribution/breakdown/forecast] [in/of/for] [{C}/{g=}]
          [over time/]
        | Why [is/did/was/does] [{X}/{C}/{X}'s {C}] [{verb}/{verbed}/so {far}/]
        | How [has/did/does] {C} [changed/vary/compare] [over time/by {G}]
        | [What will/Predict/Forecast/Estimate] [the/] {C} [be/] [next year/next month/for {X} next year]
        | Should we {verb} {X}
        | [How many {Ns}/{which}] [are/is/have/has] [{C} above/{C} below/{more} than the] average [{C}/]
        | Tell me about {X} | How many {Ns} [have/had/are] [{more} {C}/{Cer}] than {X}
        | How many {Ns} {C} {more} than {X} | How many times {Cer} is {X} than {Y}
        | [{total} {C}/{average} {C}/How many {Ns}/How many {Ns} were {verbed}] {lately}
        | By what percent did {C} {verb} from {X} to {Y}
        | How many {Ns} [are missing/have a missing/have an empty/have a blank/lack] {A}
        | How [old/long] [was/were/had] {X} [when/before/after] [it/he/she/they] {D} | [Who/What] else {that}
        | [Which/What] {Ns} {if} [have/are/{verb}] [a {N}/{if}] | [Name/Show/List] [all/every/all of] [{g=}'s/{g=}] {Ns}
        | [Will/Can/Could/Would/Should] [{X}/{C}] {verb} [{if}/] | What [caused/explains/drives/happened to] {C}
        | {what} {C} and {F} [of/for] {X}
        | How [long/many days/many years] [did/has/between/since] {X} [{verb}/take to {D}/been {verbed}]
        | [{average}/{most}] [time/days] to {D}
        | [{what}/] [difference/gap] between the [highest and lowest/largest and smallest/max and min/{average}] {C}
        | {what} [{total}/{average}] {D}
        | [Hello/Thanks/Help/What is this/What is the weather/What can you do/{unknown} {unknown}]
        | *Give a list of every {N} {if} | *Is it true that {X} has the {most} {C} | *Work out the {statistic} {C}
        | *How spread out is {C} | *{X} beats {Y} on {C}, right | *Who is the runner-up on {C}""",
    # Conditions.
    "scope": "|||||{here}|{whole}|[of/for/across/among/over] [all/the/all the/our] {Ns}|{if}|{if}|{if}|{ifs}"
    "|{of} {Ns} {if}|{of} {Ns} that {that}|{of} {Ns} {verbed} {if}|{of} [{g=} {Ns}/{gs=}]",
    "across": "[across/in/for/over/among] [all/all the/all of the/all our/all these] {Ns}",
    "whole": """
        [over/for/across/in/during] [the whole/the entire/the full/this/that] [period/table/time/range/dataset/series]
        | {across} | [statewide/nationwide/companywide/worldwide/citywide] | [over/across/for/] all [years/time/days]
        | [ever/on record/to date/of all time/for everyone/for everything]""",
    "crosses": """
        [top/tops/topped/pass/passed/exceed/surpass/beat/break/go above/rise above/go over/climb past] {v>}
        | [fall/fell/drop/dropped/dip/stay/go] [below/under] {v<} | [reach/reached/hit] {v>=}""",
    "ifs": "{if}|{if}|{if}|{if}|{if} [and//] {if}",
    "if": """
        {to} {g=} | {to} {g=} | [in/for] {g=} | {to} the {g=} {G} | {to} {G} {g=}
        | [where/when/if/whose] [the/] {G} [is/was/=] {g=} | with [a/] [{G} {g=}/{g=} {G}/{G} of {g=}]
        | {to} {g=} [and/or] {h=} | {to} the {g=} [{unit}/{N}/team/group/area/sector]
        | [not in/outside/excluding/other than/except/not from] {g!=} | {to} {g=} | {dated} | {dated} | {D} {dated}
        | {dated} | [with/having] [a/] {E} [of//] {over} | [with/having] {over} [in/] {E}
        | [where/whose] [the/] {E} [is/was/] {over} | [{over}/{E} {over}] | [with/for/of] {v=} {E} [{Ns}/]""",
    "that": """
        [are/were/is/was] {if} | [{verb}/{verbed}/were {verbed}/are {verbed}] {if} | [are/were/is/are a] {g=}
        | [are not/aren't] {g!=} | [have/had/has/{verbed}] [a/] {E} [of//] {over}
        | [have/had/has/{verbed}] {over} [in/] {E} | {E} {over} | [are/were] {over} [{E}/]
        | [have/had/use/{verbed}] [{g=}/{G} {g=}/a {g=} {G}/{g=} as {G}] | [were/was/are/] {D} {dated}
        | [are/were/{verb}/] [over {E:$}{v>}/under {E:$}{v<}]
        | [{E}/{verbed}] {crosses} | [are not/do not {verb}/did not {verb}/are non] {g!=}
        | [are/were] {G} {to} {g=} | [are/were] {E:dearer} {than} | [are/were] {more} {than} [in/] {E}""",
    "over": """
        [above/over/more than/greater than/higher than/larger than/bigger than/exceeding/exceed/exceeded/>] {v>}
        | [above/over/more than] {v>} | [below/under/less than/fewer than/lower than/smaller than/<] {v<}
        | [above/over/more than] [${v>}/{E:$}{v>}] | [below/under/less than] [${v<}/{E:$}{v<}]
        | [below/under/less than] {v<} | [at least/no less than/>=/a minimum of] {v>=}
        | {v>=} or [more/above/higher/over/older] | [exactly/equal to/=/] {v=}
        | [at most/no more than/up to/<=] {v<=} | {v<=} or [less/fewer/below/under]
        | [between {v>=} and/from {v>=} to] {v<=}""",
    "dated": """
        [in/in/in/during/for/on/from] {t=} | in {t=} | in [the year/the month of/] {t=} | [after/later than] {t>}
        | [before/prior to/earlier than] {t<} | [since/on or after] {t>=} | [in/from] {t>=} [or later/onwards]
        | [up to/through/by/until] {t<=} | [between {t>=} and/from {t>=} to] {t<=}""",
    # Words.
    "what": "What is the|What is the|What's the|What was the|What are the|What were the|whats the|Give me the"
    "|Tell me the|Show the|Show me the|Find the|Get the|I need the|What is our|What's our|Calculate the|What is|The"
    "|Look up the",
    "which": "Which {N}|Which {N}|Which {N}|What {N}|Who|Which|Which one|Which of the {Ns}|Which of our {Ns}",
    "total": "total|total|total|total|sum of|sum of the|sum of all|combined|overall|total number of|total amount of"
    "|grand total of|aggregate|cumulative",
    "together": "in total|in total|altogether|overall|combined|in all|all together|total|together|all told",
    "average": "average|average|average|average|mean|mean|avg|avg|typical|average number of|average of the"
    "|overall average|average monthly",
    "statistic": "median|median|median|mode of|standard deviation of|std dev of|variance of|range of|spread of"
    "|90th percentile of|quartiles of|weighted average|moving average of|growth rate of|percentage change in"
    "|running total of|year over year growth in",
    "most+": "highest|highest|largest|most|most|greatest|biggest|top|maximum|max|peak|best|longest|strongest|record"
    "|highest number of|highest|largest|biggest|heaviest|all-time high",
    "most-": "lowest|lowest|smallest|least|least|fewest|minimum|min|bottom|worst|shortest|weakest|lowest number of"
    "|lowest|smallest|lightest|cheapest|all-time low",
    "more+": "higher|larger|more|more|greater|bigger|longer|better",
    "more-": "lower|smaller|less|fewer|shorter|worse",
    "Cest": "{C:dearest}|{C:dearest}|{C:dearest}|{C:dearest}|{C:dearest}|{C:dearest}|{C:dearest}|{most} {C}",
    "Cer": "{C:dearer}|{C:dearer}|{C:dearer}|{C:dearer}|{C:dearer}|{more} {C}",
    "dearest+": "most expensive|most expensive|priciest|dearest|costliest|highest paid|best paid|top earning|top earner"
    "|best selling|top selling|best seller|most profitable|most populous|most populated|densest|most crowded|oldest"
    "|heaviest|tallest|longest|fastest|hottest|warmest|wettest|largest|biggest|largest|biggest|most valuable|richest"
    "|wealthiest|best rated|top rated|busiest|most visited|deepest|most experienced|most powerful|most efficient"
    "|worst ranked|lowest ranked",
    "dearest-": "cheapest|cheapest|cheapest|least expensive|lowest paid|worst paid|least paid|worst selling"
    "|least profitable|least populous|least crowded|youngest|lightest|shortest|slowest|coldest|driest|smallest"
    "|smallest|least valuable|worst rated|least visited|quietest|least experienced|least efficient|top ranked"
    "|best ranked|highest ranked|ranked first",
    "dearer+": "more expensive|more expensive|pricier|dearer|costlier|better paid|more profitable|more populous|denser"
    "|older|heavier|taller|longer|faster|hotter|warmer|wetter|larger|bigger|bigger|more valuable|richer|busier|deeper",
    "dearer-": "cheaper|cheaper|cheaper|less expensive|less profitable|less populous|younger|lighter|shorter|slower"
    "|colder|drier|smaller|smaller|less valuable|quieter",
    "than+": "than {v>}",
    "than-": "than {v<}",
    "far+": "high|big|large",
    "far-": "low|small",
    "peaks+": "peak|peaks|peaked|leads|top out|hit its high|reach its maximum",
    "peaks-": "bottom out|trails|hit its low|hit bottom|reach its minimum",
    "latest+": "latest|last|most recent|most recently|newest|final|youngest",
    "latest-": "earliest|first|first|oldest|very first|earliest|longest ago",
    "later+": "later|more recently|newer|younger",
    "later-": "earlier|sooner|older",
    "ends+": "end|stop",
    "ends-": "start|begin",
    "standing+": "shortest",
    "standing-": "longest",
    "tenure+": "for less time",
    "tenure-": "longer|the longest",
    "second": "second|2nd|third|3rd|next|fifth",
    "few": "3|5|10|two|three|five|ten",
    "lately": "[last/this/next] [year/month/week/quarter]|in the [first/second/last] [quarter/half]|in Q[1/2/3/4]"
    "|today|yesterday|on [weekends/Mondays/a Friday]|in the [last/past] {few} [days/months/years]"
    "|in the [1990/2000/80]s|year to date",
    "all": "|||in total|altogether|in all|total|overall",
    "here": "||||here|in the [table/data/file/list/dataset/sheet/spreadsheet/catalog/report]"
    "|in this [table/data/file/list/dataset]|on [the list/file/record/this list]|listed|recorded|overall|so far"
    "|right now|of all|we have|[in/at] the company",
    "of": "of|for|of the|for the|among|across|of all|from|by",
    "to": "in|in|in|for|for|from|to|at|by|on|with|of|under|via|within",
    "verb": "{unknown}|{unknown}|have|get|make|go|come|work|belong|live|sell|buy|use|take|bring in|report|receive"
    "|spend|hold|place|produce|generate|run|serve|handle|record|win|score|pay|ship|offer|carry|fall|appear|operate"
    "|employ|charge|see|reach|goes|gets|makes|comes|takes|uses|does|gives|give|stand|sit|stay|last|cover|show|contain"
    "|include|count|put|keep|send|carry out|end up|add|provide|raise|collect|own",
    "verbed": "{unknown}ed|{unknown}ed|had|got|made|went|came|works|belongs|sold|bought|used|took"
    "|brought in|reported|received|spent|held|placed|produced|generated|handled|recorded|won|scored|paid|shipped|sent"
    "|listed|based|located|saw|done|assigned|marked|classified|included|covered|given|taken|shown|left|available"
    "|currently|still|logged|issued|allocated|set aside|registered|counted|measured|observed|seen|posted|achieved"
    "|reached|served|lasted|ran|put|kept|found|collected|raised|offered|provided|awarded|approved|filed|tracked",
    "unit": "{unknown}s|units|votes|points|jobs|people|dollars|money|items|figure|level|value|amount|rate|score|number"
    "|count|volume|employment|output|tons|hours|goods|stuff|spending|cost|size|numbers|speed|charges|figures|levels"
    "|rate|data|percentage|total|price|days|sector|result|index",
    "opening": "Please|Can you tell me|Could you tell me|Do you know|I want to know|I'd like to know|Quick question:"
    "|So|OK|And|Just",
    "after number": "|||||%|{unit}",
    "filler": "{verbed}|{verbed}|{verbed}|{verbed}|{verbed}|{verbed}|{verbed}"
    "|the|a|our|all|is|of|in|we|there|that|actually|exactly|just|currently|now|really|please|about|roughly"
    "|its|their|this",
    "quality": "annual|yearly|monthly|current|overall|reported|recorded|listed|actual|exact|individual|official|daily"
    "|full|weekly|estimated",
    "derived": "margin|growth|density|share|ratio|per capita|target|forecast|change|rank|ranking",
}

# Words for made-up tables, and for what a table does not have. _ joins the words of one entry, and {name} is drawn
# from that pool.
POOLS = {
    # What the rows are.
    "noun": """
    row row row entry record item line one person people employee company product order customer transaction case
    student school project account invoice member worker staff firm business place country state city district store
    observation thing sale ticket patient user car book site shipment payment deal vendor agency program town county
    day day day day month month month year year year year hospital airport flight plant contract loan claim grant
    branch bank college university station property house home model film team player candidate nation region
    facility office job employer purchase trip permit complaint fund supplier client department area park""",
    # Titles of amounts.
    "amount": """
    salary salary sales sales revenue profit price price price unit_price cost amount total quantity units_sold
    units_in_stock budget population population area age weight height length distance duration score rating votes
    points hours income tax discount bonus freight balance assets market_value net_income gross_profit net_sales
    total_cost total_amount order_value employees students visitors beds cases deaths births spending expenses rent
    fee capacity enrollment attendance temperature speed rainfall exports imports debt interest_rate growth_rate
    unemployment_rate life_expectancy median_income average_score gdp gdp_per_capita number_of_rooms hours_worked
    hourly_rate years_of_experience shipping_cost list_price sale_price reorder_level commission margin clicks
    downloads emissions production consumption count value volume size stock max_speed min_temperature high low
    overtime_pay base_pay amount_paid amount_due total_votes percent_change wins losses poverty_(rate) crime_(rate)
    unemployment inflation delay mortality_(rate) accidents passengers tuition wage average_wage density mileage
    open_(price) close_(price) dividend earnings premium funding households tenure literacy_(rate) sold employed
    miles_per_gallon square_feet cost_per_unit income_per_person percent_over_65 turnover output""",
    "title": """
    {amount} {amount} {amount} {amount} {amount} {amount} {amount} {amount} {amount} {amount} {amount} {amount}
    {amount} {amount} {amount} {amount} {amount} {amount} {amount} {amount} {amount}_({measure}) {amount}_({measure})
    {kind}_{amount} {kind}_{amount} {kind}_{amount}_{suffix} {kind}_{amount}_{suffix} {amount}_{suffix}
    {amount}_{suffix} {noun}_{amount} {measure}_of_{noun}s_with_{kind}_{amount}_per_{noun}
    percent_of_{noun}s_that_are_{kind} {kind}_{amount}_in_{kind}_{noun}s_{suffix} num_{noun}s number_of_{noun}s
    total_{noun}s {noun}_count {noun}s""",
    "measure": """
    {amount} {amount} {amount} {amount} {amount} {amount} {amount} {amount} {amount} {amount} {amount} {amount}
    rate rate price sales spending votes jobs production cost income score share count revenue crime use tax
    employment population index prices costs output""",
    "kind": """
    net gross total average federal local private public foreign urban rural male female adult child retail food
    energy oil gas coal water health education defense online base annual monthly new other operating capital""",
    "suffix": """
    usd $ % pct in_millions per_capita 2020 million billion thousand k total estimate amount value km kg adj avg""",
    "category": """
    region department category status type country city state office team manager owner gender industry sector brand
    supplier customer product channel segment priority grade level colour party winner county continent source
    payment_method job_title ship_country sales_rep product_line location division agency vendor class species genre
    role email phone address language currency capital author director ceo description result branch warehouse
    carrier plan publisher mayor governor owner customer employee position delivery_method symbol""",
    "flag": "active remote member smoker union insured married approved private completed is_active has_{noun}",
    "date": """
    date date year year month start_date end_date hire_date order_date ship_date due_date birth_date founded opened
    created_at closed_date release_date joined invoice_date delivery_date year_built fiscal_year last_updated
    open_date founding_year""",
    "value": """
    North South East West Central Sales Finance Marketing Support Engineering Open Closed Paid Pending High Low
    Medium Active Male Female Online Retail Other Public Private Full_time Part_time New_York United_States Europe
    Asia Germany France Spain Japan China India Canada London Paris Texas Office_Supplies Credit_Card Cash Large
    Small First_Class In_Progress Shipped Delivered Cancelled A B C Red Blue Manager Analyst Bank School Health
    Energy Water Service Q1 Q2 IN OR IT No All General Home_Office Department_of_State""",
}

# Words that may stand for each other between a question and a title.
RELATED = """salary pay paid earn earner earnings wage income compensation make made $
price cost expensive cheap cheapest cheaper priciest pricier dearest dearer costliest fee charge fare rate worth $ € £
sales revenue turnover income sell sold seller amount takings spend spent money receipts $
profit profitable earnings surplus margin gain money
quantity qty units volume sold sell ordered bought buy count items pieces
volume traded trading shares
stock inventory stocked hand available
cost spend spent spending expense expenditure exp outlay amount money $
budget funding funds allocation appropriation grant award amount money
tuition fees cost expensive cheapest cheaper
rent rental expensive cheapest cheaper
freight shipping postage delivery carriage
tax taxes levy duty vat
discount markdown rebate
tip gratuity
bill check charge
loan borrowed lent principal amount
invest investment inv
population pop people inhabitants residents populous populated live persons
density dense densely densest denser crowded
employees staff workers headcount workforce employ employment jobs people emp labor labour payroll
students pupils enrollment enrolment enrolled children kids
teachers faculty instructors
visitors visits attendance traffic guests attended busiest busier quietest quieter
passengers riders ridership travelers travellers trips rode flew people busiest busier
age old oldest older young youngest younger aged
experience tenure seniority service served lasted experienced
weight weigh heavy heaviest heavier lightest lighter mass kg lbs wt
height tall tallest taller shortest shorter elevation altitude
depth deep deepest deeper
length long longest longer shortest shorter distance far farthest miles km duration minutes hours days time tenure
speed fast fastest faster slowest slower mph
mpg mileage economy efficiency efficient
horsepower hp power powerful
capacity seats mw
temperature temp hot hottest hotter warmest warmer coldest colder
rain rainfall precipitation precip wettest wetter driest drier
size area big biggest bigger large largest larger small smallest smaller amount total value population
area land acres acreage hectares sqft footage square
value val worth valuable valuation cap capitalization amount
market mkt
home house housing property dwelling
gdp gnp economy output richest richer poorest poorer wealthiest wealthier income
capita person head pc
score rating rated stars marks grade points result test
rank ranked ranking position place
votes ballots voters turnout voted
deaths died killed fatalities mortality dead fatal
murder homicide killings
accidents crashes collisions incidents
cases infections confirmed
delay late delayed
emissions co2 carbon emit pollution
debt owe owed balance due outstanding
production produce output generation generate yield harvest grow
consumption use usage used consume demand
unemployment jobless unemployed unemp
poverty poor
inflation infl
government govt gov public
expectancy lifespan longevity live
education school schooling educ degree
graduation graduates grad diploma
bedrooms beds rooms
change growth increase grew gain
average avg mean
total tot sum overall
maximum max high
minimum min low
percent percentage pct perc % share rate proportion
number no num nr count #
years yrs yr
hours hrs
winner won win wins victory
hire hired join joined start started began begin employed
birth born dob birthday
founded founding established opened open built created launched formed started
end ended finish finished closed completed expire expiration left leave quit retired terminated exit
order placed purchase bought ordered
ship shipped sent dispatched delivered
release released published issued
when date day year month time period
where city country state region location office address place town county site based located continent origin
where hq headquarters destination dest neighborhood borough district province venue
hq headquarters headquartered based
destination dest going bound
who name manager owner rep customer employee winner author director contact person driver assignee agent buyer
who vendor supplier seller contractor company firm operator officer client
category type kind class group industry sector segment field
method mode via channel
status stage
department dept division team unit
job title role position occupation post
company firm business organization employer
customer client buyer account
supplier vendor provider manufacturer maker brand make
carrier airline
publisher publishes pub
manager boss supervisor manages head lead runs ceo chief
country nation nationality
city town municipality
address addr street
zip zipcode postcode postal
code abbreviation abbr id
symbol ticker
gender sex
surname last family
phone telephone tel mobile
purpose description reason
amount amt
balance bal
dividend div payout
interest apr
premium insurance
deposits savings
returns refunds returned
subscribers subscriptions members circulation
applications applicants apps applied
accepted admitted admissions
downloads installs
views impressions pageviews
conversions converted conv
citations cites cited
satisfaction csat rating
overtime ot
bonus incentive
dependents children kids
households hh families
immigrants immigration migrants foreign
elderly seniors
women female
men male
doctors physicians
crime crimes offenses offences
arrests arrested
injuries injured hurt
prisoners inmates incarceration incarcerated
defense defence military
health medical healthcare
vehicles cars autos
fuel gas gasoline petrol
electricity power energy
highway hwy roads
cylinders cyl
floors stories storeys
deficit shortfall
exports exported exporter
imports imported importer
gross grossing box takings
median med
estimate estimated est
product item goods article""".split("\n")

# Parts of the titles of what is worst when it is highest.
LOWER_IS_BETTER = (
    "poverty|crime|unemp|jobless|inflation|delay|mortality|death|accident|losses|debt|emission|pollution|murder"
    "|deficit|fatalit|complaint|error|defect|obesity|dropout|churn|waiting|injur|damage|illiteracy|absen|violen"
)

# A word of a cell, or after = a whole cell, and the other words that people use for it.
ALIASES = dict(entry.strip().split(" ", 1) for entry in """
    female women woman | male men man | =f female women woman | =m male men man | women female | men male
    | =united_states us usa america | =united_states_of_america us usa | =district_of_columbia dc
    | =usa us united states america | =us usa united states america
    | =uk united kingdom britain british | =united_kingdom uk britain british | france french | spain spanish
    | switzerland swiss | netherlands dutch | sweden swedish | ireland irish | mexico mexican | representative rep
    | prof professor | mgr manager | asst assistant | assoc associate | =hr human resources | =human_resources hr
    | =d democrat | =r republican | dem democrat | democratic democrat | rep republican | =new_york ny nyc
    | mon monday | tue tuesday | wed wednesday | thu thursday | thur thursday | fri friday | sat saturday | sun sunday
    | =al alabama | =ak alaska | =az arizona | =ar arkansas | =ca california | =co colorado | =ct connecticut
    | =de delaware | =fl florida | =ga georgia | =hi hawaii | =id idaho | =il illinois | =in indiana | =ia iowa
    | =ks kansas | =ky kentucky | =la louisiana | =me maine | =md maryland | =ma massachusetts | =mi michigan
    | =mn minnesota | =ms mississippi | =mo missouri | =mt montana | =ne nebraska | =nv nevada | =nh new hampshire
    | =nj new jersey | =nm new mexico | =ny new york | =nc north carolina | =nd north dakota | =oh ohio | =ok oklahoma
    | =or oregon | =pa pennsylvania | =ri rhode island | =sc south carolina | =sd south dakota | =tn tennessee
    | =tx texas | =ut utah | =vt vermont | =va virginia | =wa washington | =wi wisconsin | =wy wyoming
""".split("|"))  # fmt: skip
