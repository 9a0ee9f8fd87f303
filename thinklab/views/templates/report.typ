// The PDF report. Every text comes from document.json as a string, which typst never reads as markup.
#let report = json("document.json")
#let (ink, quiet, rule, wash, blue, warning) = ("1d2228", "5c6670", "dde2e7", "f5f7f9", "0068a3", "6b3d00").map(rgb)
#let chinese = ("Noto Sans CJK SC", "Source Han Sans SC", "PingFang SC", "Microsoft YaHei")
#let prose(words) = words.replace(regex("\s+"), " ").trim()
#let small(body) = text(7.5pt, quiet, body)
#let clipped(words, most) = {
  let letters = prose(words).clusters()
  if letters.len() > most { letters.slice(0, most - 1).join() + "…" } else { prose(words) }
}

#set document(title: prose(report.title), date: none)
#set text(9pt, ink, font: ("DejaVu Sans", ..chinese), ligatures: false)
#set par(spacing: 0.95em, leading: 0.6em)
#set page("a4", margin: (x: 48pt, top: 48pt, bottom: 60pt), footer: grid(
  columns: (1fr, auto),
  gutter: 12pt,
  text(6.5pt, warning, report.footer),
  small(context counter(page).display("1 / 1", both: true)),
))
#show heading: set block(above: 1.5em, below: 0.9em)
#show heading.where(level: 1): set text(13pt)
#show heading.where(level: 2): set text(10pt)
#show raw: set text(7.5pt, font: ("DejaVu Sans Mono", ..chinese))
// A line may break inside a word that is too long for it, such as a hash or a path.
#let breaking(length, body) = {
  show regex("[!-~¡-ԯ]{" + str(length) + ",}"): word => word.text.clusters().map(box).join()
  body
}
#show: breaking.with(36)

#let subheading(words) = if words != "" { heading(level: 2, prose(words)) }

#let verbatim(words) = block(raw(words, block: true), spacing: 0.7em)

#let labelled(item) = block(width: 100%, fill: wash, inset: 7pt, radius: 3pt, breakable: item.text.len() > 1500, {
  block(small(strong(prose(item.label))), sticky: true, below: 0.7em)
  verbatim(item.text)
})

#let paragraph(item) = {
  par(prose(item.text))
  for command in item.commands { pad(left: 10pt, verbatim(command)) }
}

#let finding(it) = {
  block(sticky: true, width: 100%, above: 1.8em, inset: (top: 9pt), stroke: (top: 2pt + if it.certain { blue } else { quiet }), {
    if it.name != "" { strong(prose(it.name)) + h(0.8em) }
    small(prose(it.facts))
    par(text(12.5pt, strong(prose(it.headline))))
  })
  if it.lead != "" { par(prose(it.lead)) }
  it.evidence.map(paragraph).join()
  for caveat in it.caveats {
    set text(8.5pt, warning)
    block(width: 100%, fill: rgb("fdf5e3"), stroke: (left: 2pt + rgb("e69f00")), inset: 6pt, paragraph(caveat))
  }
}

#let requests(it) = {
  subheading(it.name)
  set text(8.5pt)
  it.notes.map(paragraph).join()
  for server in it.servers {
    server.requests.map(labelled).join()
    server.notes.map(paragraph).join()
  }
}

#let chart(it) = {
  block(breakable: false, width: 100%, above: 1.5em, {
    subheading(it.heading)
    let picture = image(it.file, width: if it.panels { 100% } else { 72% })
    // One that is taller than a page shrinks to fit.
    layout(room => align(center, if measure(picture, ..room).height > 640pt { image(it.file, height: 640pt) } else { picture }))
  })
  if it.caption != "" { small(prose(it.caption)) }
}

#let cells(it) = {
  subheading(it.heading)
  if it.text != "" { block(prose(it.text), sticky: it.table != none) }
  if it.table == none { return }
  let heads = it.table.heads.map(head => clipped(head, 24))
  let line(row) = {
    let texts = row.texts.map(words => clipped(words, 40))
    if row.starred { texts.first() = "★ " + texts.first() }
    texts
  }
  // The type is as large as lets the longest text of every column fit on one line.
  let lines = it.table.groups.values().flatten().map(line)
  let longest = array.zip(heads, ..lines).map(column => column.dedup(key: str.len).sorted(key: str.len).last())
  block(breakable: lines.len() + it.table.groups.len() > 40, layout(room => {
    let widths = longest.zip(heads).map(pair => calc.max(..pair.map(words => measure(text(8pt, words)).width)) + 9pt)
    set text(8pt * calc.min(1, room.width / widths.sum()))
    table(
      columns: widths.map(width => width / 1pt * 1fr),
      align: right,
      stroke: (_, y) => (bottom: if y == 0 { 0.6pt + ink } else { 0.3pt + rule }),
      inset: (x: 0.15em, y: 0.45em),
      table.header(..heads.map(head => text(quiet, head))),
      ..for (heading, rows) in it.table.groups {
        if heading != "" {
          (table.header(level: 2, table.cell(colspan: heads.len(), align: left, fill: wash, strong(clipped(heading, 100)))),)
        }
        for row in rows {
          line(row).map(words => if row.starred { table.cell(fill: rgb("e5f1f9"), text(blue, words)) } else { words })
        }
      },
    )
  }))
  small(prose(it.table.key))
}

#let settings(it) = {
  subheading(it.heading)
  let value(item) = {
    if item.label != "" { block(small(prose(item.label) + ":"), spacing: 0.7em) }
    verbatim(item.text)
  }
  let rows = it.values.pairs().map(((name, values)) => (small(prose(name)), values.map(value).join()))
  grid(columns: (135pt, 1fr), column-gutter: 6pt, row-gutter: 5pt, ..rows.flatten())
}

#let writers = (
  Finding: finding,
  Requests: requests,
  Figure: chart,
  TableBlock: cells,
  Terms: it => for (term, meaning) in it.meanings { par(text(8pt)[#strong(prose(term) + ":") #prose(meaning).]) },
  SettingList: settings,
)

#text(19pt, strong(breaking(24, prose(report.title))))
#for (number, section) in report.sections.enumerate() {
  if number > 0 { heading(section.heading) }
  for item in section.blocks { writers.at(item.kind)(item) }
}
